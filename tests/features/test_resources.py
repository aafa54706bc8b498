"""Bounds on memory and on the number of operations."""

import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import posthoc_uq as uq
from tests.support import (
    ESTIMATORS,
    PREPROCESS,
    DigitNet,
    X,
    Y,
    create_estimator,
    create_linear,
    create_network,
    get_fitted_estimator,
)


class AllocationCounter(TorchDispatchMode):
    """Measures the tensors that operators allocate: the total, the largest and the peak bytes."""

    def __init__(self):
        super().__init__()
        self.total_bytes = self.largest_bytes = self.peak_bytes = self._live_bytes = 0

    def _release_bytes(self, byte_count):
        self._live_bytes -= byte_count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not any(value.alias_info for value in operator._schema.returns):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self.total_bytes += tensor.nbytes
                self.largest_bytes = max(self.largest_bytes, tensor.nbytes)
                self._live_bytes += tensor.nbytes
                self.peak_bytes = max(self.peak_bytes, self._live_bytes)
                weakref.finalize(tensor, self._release_bytes, tensor.nbytes)
        return result


def create_clusters(sample_count, feature_count):
    y = np.arange(sample_count) % 10
    x = np.random.default_rng(0).standard_normal((sample_count, feature_count), np.float32)
    x[np.arange(sample_count), y] += 3
    return x, y


def test_allocations_of_auto_fit_grow_linearly():
    total_bytes = []
    for sample_count in (6_000, 48_000):
        classifier = uq.AutoUQClassifier(create_linear(np.eye(10, 32).tolist()))
        with AllocationCounter() as counter:
            classifier.fit(*create_clusters(sample_count, 32))
        total_bytes.append(counter.total_bytes)
    assert total_bytes[1] / total_bytes[0] < 12


def test_knn_memory_is_independent_of_the_reference_size():
    x, y = create_clusters(40_000, 12)
    model = create_linear(np.eye(10, 12).tolist())
    detector = uq.OODDetector(model, method="knn").fit(x, y, X_cal=x[:200] + 0.5)
    with AllocationCounter() as counter:
        detector.predict_uncertainty(x[:1000])
    assert counter.total_bytes > 150e6  # All similarities.
    assert counter.largest_bytes < 10e6
    assert counter.peak_bytes < 30e6


def test_streamed_images_are_released():
    references, live_counts = [], []

    def generate_images():
        for index in range(40):
            image = Image.new("L", (2000, 2000), index)
            references.append(weakref.ref(image))
            live_counts.append(sum(reference() is not None for reference in references))
            yield image

    uq.Backbone(create_network(), preprocess=PREPROCESS).fit_transform(generate_images())
    assert max(live_counts) <= 36


@pytest.mark.parametrize("name", ESTIMATORS)
def test_lazy_images_stay_unloaded(name, tmp_path):
    Image.new("RGB", (64, 48), "red").save(tmp_path / "photo.jpg")
    with Image.open(tmp_path / "photo.jpg") as image:
        assert len(get_fitted_estimator(name).predict([image, image])) == 2
        assert isinstance(image, ImageFile.ImageFile) and image.tile  # Loading empties `tile`.


class HookedNet(DigitNet):
    def __init__(self, seed):
        super().__init__()
        self.load_state_dict(create_network(seed).state_dict())
        self.conv1.register_forward_hook(self.ignore_output)

    def ignore_output(self, module, inputs, output):
        pass


@pytest.mark.parametrize("name", ["sdc", "auto_members"])
def test_discarded_estimator_with_a_bound_hook_is_freed(name):
    estimator = create_estimator(name, [HookedNet(0), HookedNet(1)]).fit(X, Y)
    references = [
        weakref.ref(model)
        for backbone in estimator.predictor_.backbones
        for model in (backbone.model, backbone.feature_spec_.trunk.snapshot.model)
    ]
    del estimator
    for _ in range(2):  # Collecting the user's model releases its snapshot.
        gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
