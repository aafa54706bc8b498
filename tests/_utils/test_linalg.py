"""Every implementation of the linear product gives the same result."""

import numpy as np
import pytest
import torch

from posthoc_uq._utils import linalg
from tests.support import assert_close


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("sample_count", [1, 100])
def test_apply_linear_equals_numpy(has_avx512, groups, sample_count, monkeypatch):
    monkeypatch.setattr(linalg, "_HAS_AVX512", has_avx512)
    x = torch.randn(sample_count, 3, groups * 100)
    weight, bias = torch.randn(200, 100), torch.randn(200)
    pairs = zip(np.split(x.numpy(), groups, -1), np.split(weight.numpy(), groups))
    expected = np.concatenate([a @ b.T for a, b in pairs], -1) + bias.numpy()
    assert_close(linalg.apply_linear(x, weight, bias, groups), expected)
