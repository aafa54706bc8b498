"""Top-label calibration."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import posthoc_uq as uq
from posthoc_uq.metrics import expected_calibration_error
from tests.support import assert_close


def draw_samples(seed, sample_count, class_count=20):
    """Return logits whose top class is correct with a probability that no temperature gives."""
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(sample_count, class_count))
    log_odds = special.logit(special.softmax(logits, axis=1).max(1))
    true_confidence = special.expit(1.5 * np.tanh(log_odds) + 0.8)
    order = np.argsort(-logits, axis=1)
    y = np.where(rng.random(sample_count) < true_confidence, order[:, 0], order[:, 1])
    return logits, y, true_confidence


def fit_calibrator(logits, y, method="top_label"):
    return uq.CalibratedClassifier(uq.SoftmaxClassifier("logits"), method=method).fit(logits, y)


def test_top_label_recovers_true_confidence_where_temperature_cannot():
    (logits, y, _), (test_logits, y_test, true_confidence) = (draw_samples(s, 8000) for s in (0, 1))
    top_label, temperature = (
        fit_calibrator(logits, y, method).predict_proba(test_logits)
        for method in ("top_label", "temperature")
    )
    assert np.abs(top_label.max(1) - true_confidence).mean() < 0.04
    ece = expected_calibration_error
    assert ece(y_test, top_label) < ece(y_test, temperature) / 2


@given(st.integers(0, 999), st.integers(2, 30), st.sampled_from([0.01, 1, 300]))
def test_top_label_preserves_argmax_and_ratios_of_other_classes(seed, class_count, scale):
    logits, y, _ = draw_samples(seed, 90, class_count)
    clf, test_logits = fit_calibrator(logits, y), scale * logits
    log_proba = clf.predict_log_proba(test_logits)
    assert (log_proba.argmax(1) == logits.argmax(1)).all()
    assert_close(np.exp(log_proba).sum(1), 1, 1e-12)
    gaps, expected = (np.diff(np.sort(z)[:, :-1]) for z in (log_proba, test_logits))
    assert_close(gaps, expected / clf.temperature_, 1e-8)


def test_top_label_confidence_increases_with_margin():
    logits, y, _ = draw_samples(0, 2000)
    test_logits = np.linspace(0.01, 12, 200)[:, None] * np.eye(20)[0]
    assert (np.diff(fit_calibrator(logits, y).predict_proba(test_logits)[:, 0]) > 0).all()
