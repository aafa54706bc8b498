"""The logit cosine against its formula in NumPy."""

import numpy as np
from scipy import special

import posthoc_uq as uq
from tests.support import assert_close, create_linear


def test_logit_cosine_matches_its_formula():
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(30, 10)), rng.normal(size=30)
    features, queries = rng.random((2, 40, 10), dtype=np.float32)
    centered_weight, offsets = weight - weight.mean(0), queries - features.mean(0)
    std = (features @ centered_weight.T).std(0)
    standardized = offsets @ centered_weight.T / (std + 0.01 * std.mean())
    probabilities = special.softmax(queries @ weight.T + bias, axis=1)
    expected = -(probabilities * standardized).sum(1) / np.linalg.norm(offsets, axis=1)

    backbone = uq.Backbone(create_linear(weight, bias.tolist()), head="pretrained")
    detector = uq.OODDetector(backbone, method="logit_cosine").fit(features, X_cal=queries + 1)
    assert_close(detector.predict_uncertainty(queries), expected)
