"""Logits that are calibrated by construction: x = SEPARATION * one_hot(y) + standard noise."""

import numpy as np

import posthoc_uq as uq

SEPARATION = 2.5


def draw_logits(rng, count, prior=(0.25,) * 4, noise=1.0, separation=SEPARATION):
    """Return logits and labels; the logits are the exact posterior's for a uniform prior."""
    y = rng.choice(len(prior), count, p=prior)
    x = noise * rng.standard_normal((count, len(prior)))
    x[np.arange(count), y] += separation
    return (separation * x).astype(np.float32), y


def fit_monitor(logits, y, groups=None, **parameters):
    backbone = uq.Backbone("logits", classes=list(range(logits.shape[1])))
    classifier = uq.SoftmaxClassifier(backbone).fit(logits)
    return uq.DriftMonitor(classifier, **parameters).fit(logits, y, groups=groups)


def assert_results_equal(actual, expected):
    for name, value in vars(expected).items():
        if isinstance(value, float | np.ndarray):
            np.testing.assert_allclose(getattr(actual, name), value, rtol=1e-5, err_msg=name)
        else:
            assert getattr(actual, name) == value, name
