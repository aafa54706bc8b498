"""Probabilities that reproduce the reference's accuracy and class proportions.

Only the estimates read them. The tests read the classifier's own outputs, which the reference did
not influence.
"""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

_LOG_TEMPERATURE_BOUNDS = (math.log(1e-2), math.log(1e3))
_BIAS_PSEUDO_COUNT = 5.0  # Keeps the bias of a class with few samples near its center.
_BIAS_ITERATION_COUNT = 50
_MAX_LOG_RATIO = 80.0  # Smaller probabilities would be subnormal in float32, which is slow.


def fit_recalibration(
    log_proba: np.ndarray, targets: np.ndarray, accuracy: float, prior: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the temperature and the class biases of ``softmax(log_proba / T + biases)``."""
    predicted, class_count = log_proba.argmax(1), log_proba.shape[1]
    log_ratios = log_proba - log_proba.max(1, keepdims=True)

    def compute_proba(log_temperature: float, biases: np.ndarray) -> np.ndarray:
        logits = np.maximum(log_ratios * math.exp(-log_temperature), -_MAX_LOG_RATIO)
        return softmax(logits + biases, axis=1)

    def match_accuracy(biases: np.ndarray) -> float:
        def compute_gap(log_temperature: float) -> float:
            proba = compute_proba(log_temperature, biases)
            return float(proba[np.arange(len(proba)), predicted].mean()) - accuracy

        low, high = _LOG_TEMPERATURE_BOUNDS
        if compute_gap(low) <= 0:
            return low
        return high if compute_gap(high) >= 0 else brentq(compute_gap, low, high, xtol=1e-3)

    biases = np.zeros(class_count, np.float32)
    proba = compute_proba(match_accuracy(biases), biases)
    biases = _fit_biases(proba, np.bincount(targets, minlength=class_count), prior)
    return math.exp(match_accuracy(biases)), biases


def _fit_biases(proba: np.ndarray, label_counts: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Maximize the likelihood of per-class factors under a gamma prior, by minorization.

    The factors are centered on 1, which suits a classifier that was trained on the class mix
    `prior`, or on `prior`, which suits one that was trained on balanced classes.
    """
    center = max(
        (np.ones(len(prior), np.float32), (prior * len(prior)).astype(np.float32)),
        key=lambda factors: label_counts @ np.log(factors) - np.log(proba @ factors).sum(),
    )
    factors = center.copy()
    for _ in range(_BIAS_ITERATION_COUNT):
        expected_counts = (1 / (proba @ factors)) @ proba
        rates = expected_counts + _BIAS_PSEUDO_COUNT / center
        factors[:] = (label_counts + _BIAS_PSEUDO_COUNT) / rates
    return np.log(factors)
