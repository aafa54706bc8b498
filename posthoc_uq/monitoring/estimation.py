"""Estimate the class prior and the accuracy of unlabeled samples.

The prior is estimated by expectation maximization. The accuracy under covariate shift is that
of confidence optimal transport with thresholding (COTT; Lu et al. 2023).
"""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array
from scipy.special import pdtrc

from posthoc_uq.monitoring.outputs import SampleOutputs

MAX_ESTIMATION_SAMPLES = 4096
_MAX_EM_ITERATIONS, _EM_TOLERANCE = 200, 1e-4
_MIN_TRANSPORT_PROBA = 0.01  # Smaller probabilities count as 0, which keeps the program sparse.
_MAX_DISPLACED_FRACTION = 0.015  # Of the samples, by sampling noise in the class counts.


def compute_shrinkage_weight(counts: np.ndarray, prior: np.ndarray) -> float:
    """Return the James-Stein weight of the proportions of `counts`, against `prior`.

    It is the fraction of their chi-squared distance that sampling noise does not explain.
    """
    expected = counts.sum() * prior
    distance, noise = float(((counts - expected) ** 2 / expected).sum()), len(prior) - 1
    return 1 - noise / distance if distance > noise else 0.0


def estimate_label_shift(
    outputs: SampleOutputs, reference_prior: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the class prior and the accuracy, if only the class proportions have changed."""
    classes, proba, class_count = outputs.top_classes, outputs.top_proba, len(reference_prior)
    counts = np.bincount(classes[np.arange(len(proba)), proba.argmax(1)], minlength=class_count)
    weight = compute_shrinkage_weight(counts, reference_prior)
    # The probability outside the top classes is distributed like the prior.
    remainders = np.maximum(1 - proba.sum(1, keepdims=True, dtype=float), 1e-12)
    ratios = proba / reference_prior[classes]

    def compute_posteriors(class_priors: np.ndarray) -> np.ndarray:
        joint = ratios * class_priors
        return joint / (joint.sum(1, keepdims=True) + remainders)

    prior = reference_prior
    for _ in range(_MAX_EM_ITERATIONS):
        posteriors = compute_posteriors(prior[classes])
        totals = np.bincount(classes.ravel(), posteriors.ravel(), class_count) / len(outputs)
        totals += max(0, 1 - totals.sum()) * prior
        previous, prior = prior, weight * totals + (1 - weight) * reference_prior
        if np.abs(prior - previous).sum() < _EM_TOLERANCE:
            break
    # Without its own contribution to the prior, a sample cannot confirm its own prediction.
    posteriors = compute_posteriors(prior[classes] - weight * posteriors / len(outputs))
    return prior / prior.sum(), float(posteriors[:, 0].mean().clip(0, 1))


def compute_capacities(prior: np.ndarray, sample_count: int, prior_count: float) -> np.ndarray:
    """Return the number of samples that each class may receive.

    COTT enforces `prior` exactly, so it reads sampling noise as errors. Each capacity has a margin
    for that noise, and for the noise of a `prior` that was estimated from `prior_count` samples.
    """
    inflation = 1 + sample_count / prior_count
    means = prior * sample_count / inflation
    for z_score in np.arange(0, 6, 0.1):
        capacities = np.ceil(means + z_score * np.sqrt(means))
        excess = means * pdtrc(capacities - 1, means) - capacities * pdtrc(capacities, means)
        if excess.sum() <= _MAX_DISPLACED_FRACTION * means.sum():  # E max(0, Poisson - capacity)
            break
    return np.ceil(capacities * inflation)


def compute_transported_proba(outputs: SampleOutputs, capacities: np.ndarray) -> np.ndarray:
    """Return each sample's confidence, or 0 if optimal transport moves it to another class.

    The transport maximizes the total probability of the assigned classes, within `capacities`.
    """
    confidence, sample_count = outputs.top_proba[:, 0], len(outputs)
    if (np.bincount(outputs.predicted, minlength=len(capacities)) <= capacities).all():
        return confidence
    is_edge = outputs.top_proba >= _MIN_TRANSPORT_PROBA
    is_edge[:, 0] = True
    samples, ranks = is_edge.nonzero()
    rows = np.concatenate([samples, sample_count + outputs.top_classes[is_edge]])
    constraints = coo_array(
        (np.ones(len(rows)), (rows, np.tile(np.arange(len(samples)), 2))),
        (sample_count + len(capacities), len(samples)),
    )
    limits = np.concatenate([np.ones(sample_count), capacities])
    # The constraint matrix is totally unimodular, so the simplex solution is an assignment.
    plan = linprog(-outputs.top_proba[is_edge], constraints, limits, method="highs-ds").x
    return np.where(plan[ranks == 0] > 0.5, confidence, 0)


def fit_threshold(proba: np.ndarray, accuracy: float) -> tuple[float, float]:
    """Return the arguments with which `apply_threshold` gives `accuracy` for `proba`."""
    threshold = float(np.quantile(proba, 1 - accuracy, method="inverted_cdf"))
    low, high = (apply_threshold(proba, threshold, fraction) for fraction in (0, 1))
    return threshold, (accuracy - low) / (high - low)


def apply_threshold(proba: np.ndarray, threshold: float, tie_fraction: float) -> float:
    """Return the fraction of `proba` above `threshold`, plus `tie_fraction` of that equal to it."""
    return float(np.where(np.isclose(proba, threshold), tie_fraction, proba > threshold).mean())
