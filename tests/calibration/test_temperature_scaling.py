"""Temperature and vector scaling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

import posthoc_uq as uq
from tests.support import X_TEST, X, Y, assert_close, get_fitted_estimator


def fit_calibrated(logits, y, **options):
    return uq.CalibratedClassifier(uq.SoftmaxClassifier("logits"), **options).fit(logits, y)


def sample_logits(seed, class_count, sample_count=2000):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(sample_count, class_count))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize(
    ("logits", "y", "temperature"),
    [
        ([2.0, 0], [0, 0, 0, 1], 1.8205),
        ([5.0, 3], [0, 0, 0, 1], 1.8205),
        ([0.5, 0], [0] * 9 + [1], 0.2276),
    ],
)
def test_temperature_matches_known_values(logits, y, temperature):
    assert fit_calibrated([logits] * len(y), y).temperature_ == pytest.approx(temperature, abs=1e-4)


@pytest.mark.parametrize(
    ("y", "cause"), [([1, 1, 1, 0], "chance"), ([0] * 4, "no misclassification")]
)
@pytest.mark.parametrize("method", ["temperature", "vector"])
def test_undetermined_temperature_is_finite_and_warns(y, cause, method):
    with pytest.warns(UserWarning, match=cause):
        classifier = fit_calibrated([[2.0, 0]] * 4, y, method=method)
    assert 0 < classifier.temperature_ < np.inf and classifier.predict([[2.0, 0]]) == 0


@given(st.integers(0, 999), st.integers(2, 50), st.sampled_from([0.02, 0.5, 1, 4, 100]))
def test_temperature_minimizes_log_loss(seed, class_count, factor):
    logits, y = sample_logits(seed, class_count)

    def compute_loss(log_temperature):
        return -special.log_softmax(logits / np.exp(log_temperature), axis=1)[
            np.arange(len(y)), y
        ].mean()

    expected = factor * np.exp(optimize.minimize_scalar(compute_loss, (-1, 1)).x)
    assert fit_calibrated(factor * logits, y).temperature_ == pytest.approx(expected, rel=1e-3)


def test_pooled_method_scales_its_log_probabilities():
    inner = get_fitted_estimator("ensemble")
    classifier = uq.CalibratedClassifier(FrozenEstimator(inner)).fit(X, Y)
    expected = special.softmax(inner.predict_log_proba(X_TEST) / classifier.temperature_, axis=1)
    assert_close(classifier.predict_proba(X_TEST), expected, 1e-9)


def test_vector_scaling_removes_class_bias():
    (logits, y), (test_logits, y_test) = sample_logits(0, 4), sample_logits(1, 4)
    bias = np.array([2.0, 0, -1, 0])
    temperature_loss, vector_loss = (
        log_loss(
            y_test,
            fit_calibrated(logits + bias, y, method=method).predict_proba(test_logits + bias),
        )
        for method in ("temperature", "vector")
    )
    assert (
        vector_loss
        < log_loss(y_test, special.softmax(test_logits, axis=1)) + 0.01
        < temperature_loss - 0.05
    )


def test_vector_scaling_keeps_class_without_calibration_samples():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(6000, 4))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    clf = uq.CalibratedClassifier(uq.SoftmaxClassifier("logits"), method="vector")
    assert np.mean(clf.fit(logits[y < 3], y[y < 3]).predict(logits) == 3) > 0.22
