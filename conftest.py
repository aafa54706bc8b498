"""Settings for the tests and the doctests."""

import matplotlib
import matplotlib.pyplot as plt
import pytest
import torch
from hypothesis import HealthCheck, settings

from posthoc_uq import clear_cache

# Doctest collection would import it, which registers the device for the whole process.
collect_ignore = ["tests/simulated_device.py"]

matplotlib.use("Agg")
settings.register_profile(
    "quick",
    max_examples=10,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _reset_global_state(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("Requires a CUDA device.")
    clear_cache()
    torch.manual_seed(0)
    yield
    plt.close("all")
