"""Two-sample tests of new outputs against the reference, and the interpretation of the result."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import kolmogorov

from posthoc_uq.monitoring.estimation import estimate_label_shift
from posthoc_uq.monitoring.outputs import SampleOutputs
from posthoc_uq.monitoring.reference import Reference
from posthoc_uq.monitoring.result import DriftResult, DriftType

_EXCEEDANCE_COUNT = 20  # The permutation test stops after this many larger statistics.
_PERMUTATION_BLOCK_SIZE, _MAX_PERMUTATION_COUNT = 100, 1_000_000
_LABEL_SHIFT_LEVEL = 0.01  # The probability of calling a pure label shift "covariate".


def compute_class_p_value(
    first: np.ndarray, second: np.ndarray, level: float, rng: np.random.Generator
) -> float:
    """Return the permutation p-value of Pearson's statistic for two samples of class indices.

    It is valid for any class counts. It uses the sequential Besag-Clifford rule, with
    enough permutations to resolve a thirtieth of `level`.
    """
    codes, totals = np.unique(np.r_[first, second], return_inverse=True, return_counts=True)[1:]
    # Both samples give the same statistic, and the smaller one is faster to draw.
    smaller = min(codes[: len(first)], codes[len(first) :], key=len)
    is_sparse = len(smaller) < 10 * len(totals)

    def compute_statistic(counts: np.ndarray) -> np.ndarray:
        return ((counts - totals * len(smaller) / len(codes)) ** 2 / totals).sum(-1)

    observed = compute_statistic(np.bincount(smaller, minlength=len(totals))) * (1 - 1e-9)
    exceedances: list[int] = []
    count, max_count = 0, min(math.ceil(30 / level), _MAX_PERMUTATION_COUNT)
    while count < max_count:
        draws = rng.multivariate_hypergeometric(
            totals, len(smaller), _PERMUTATION_BLOCK_SIZE, "count" if is_sparse else "marginals"
        )
        exceedances.extend(count + 1 + np.flatnonzero(compute_statistic(draws) >= observed))
        count += _PERMUTATION_BLOCK_SIZE
        if len(exceedances) >= _EXCEEDANCE_COUNT:
            return _EXCEEDANCE_COUNT / int(exceedances[_EXCEEDANCE_COUNT - 1])
    return (len(exceedances) + 1) / (count + 1)


def compute_weighted_p_value(reference: np.ndarray, weights: np.ndarray, new: np.ndarray) -> float:
    """Return the asymptotic Kolmogorov-Smirnov p-value, for a reference with sample `weights`."""
    masses = np.r_[weights / weights.sum(), np.full(len(new), -1 / len(new))]
    ranks = np.unique(np.r_[reference, new], return_inverse=True)[1]
    distance = np.abs(np.bincount(ranks, masses).cumsum()).max()
    return float(kolmogorov(distance / np.linalg.norm(masses)))


def combine_p_values(p_values: Sequence[float]) -> float:
    """Return Bonferroni's p-value, which is valid under any dependence between the tests."""
    return min(1.0, len(p_values) * min(p_values))


def create_result(
    reference: Reference,
    outputs: SampleOutputs,
    *,
    p_value: float,
    false_alarm_rate: float,
    has_class_drift: bool,
    sample_count: int,
    group_count: int,
) -> DriftResult:
    """Determine the type of drift, and estimate the accuracy of `outputs` accordingly."""
    prior, accuracy = estimate_label_shift(outputs, reference.prior)
    is_drift = bool(p_value <= false_alarm_rate)
    drift_type: DriftType | None = None
    weights = (prior / reference.prior)[reference.targets]
    if is_drift and has_class_drift and _matches_weighted_reference(reference, weights, outputs):
        # With few samples per class, `accuracy` is too high, and the reference's is noisy.
        weighted_accuracy = np.average(reference.predicted == reference.targets, weights=weights)
        drift_type, accuracy = "label", float(accuracy + weighted_accuracy) / 2
    elif is_drift:
        drift_type, accuracy = "covariate", reference.estimate_transport_accuracy(outputs)
    return DriftResult(p_value, is_drift, drift_type, accuracy, prior, sample_count, group_count)


def _matches_weighted_reference(
    reference: Reference, weights: np.ndarray, outputs: SampleOutputs
) -> bool:
    """Return whether the scores are distributed like the reference's under sample `weights`."""
    p_values = [
        compute_weighted_p_value(reference_scores, weights, scores)
        for reference_scores, scores in zip(reference.scores.T, outputs.scores.T)
    ]
    return min(p_values) * len(p_values) > _LABEL_SHIFT_LEVEL
