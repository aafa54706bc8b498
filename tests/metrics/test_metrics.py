"""The metrics against known values, scikit-learn, and their definitions."""

import functools
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import log_loss, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from posthoc_uq import metrics
from posthoc_uq.metrics import expected_calibration_error as ece
from tests.support import CLASSIFIERS, NOISE, X_TEST, Y_TEST, get_fitted_estimator

seeds = st.integers(0, 2**16)


def test_auroc_ranks_scores_of_any_magnitude():
    assert metrics.ood_auroc([97, 98], [99, 100]) == 1
    assert metrics.ood_auroc([1e-300, 2e-300], [3e-300, np.inf]) == 1


def test_ood_fpr_is_the_fraction_of_accepted_ood_samples():
    assert metrics.ood_fpr(range(1, 21), [10.5] * 2 + [30] * 18) == pytest.approx(0.10)
    assert metrics.ood_fpr(range(1, 101), [55, 55.5], tpr=0.55) == 0.5


@given(seeds)
def test_auroc_matches_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores, is_positive = rng.integers(5, size=60), np.arange(60) % 3 == 0
    expected = pytest.approx(roc_auc_score(is_positive, scores))
    assert metrics.ood_auroc(scores[~is_positive], scores[is_positive]) == expected
    assert metrics.misclassification_auroc(np.zeros(60), is_positive * 1, scores) == expected


@given(seeds)
def test_aurc_is_the_mean_risk_over_all_tie_orderings(seed):
    rng = np.random.default_rng(seed)
    scores, is_error = rng.integers(3, size=5), rng.integers(2, size=5)
    orders = [
        p for p in map(list, itertools.permutations(range(5))) if min(np.diff(scores[p])) >= 0
    ]
    expected = np.mean([is_error[order][:k].mean() for order in orders for k in range(1, 6)])
    assert metrics.aurc(np.zeros(5), is_error, scores) == pytest.approx(expected)


@pytest.mark.parametrize("y_pred", [[0, 1], [1, 0]])
def test_auroc_is_undefined_if_all_or_no_samples_are_misclassified(y_pred):
    with pytest.warns(UndefinedMetricWarning, match="of 2 samples are misclassified"):
        assert np.isnan(metrics.misclassification_auroc([0, 1], y_pred, [0.1, 0.2]))


def test_undefined_auroc_scorer_recommends_the_aurc():
    clf = get_fitted_estimator("softmax")
    with pytest.warns(UndefinedMetricWarning, match="NaN.*neg_aurc_scorer"):
        assert np.isnan(metrics.misclassification_auroc_scorer(clf, X_TEST, clf.predict(X_TEST)))


@pytest.mark.parametrize("convert", [np.array, np.float32, torch.tensor])
def test_known_calibration_errors(convert):
    assert ece([0, 1], convert([[0.95, 0.05], [1, 0]]), n_bins=10) == pytest.approx(0.475)
    assert ece([1, 1], convert([[0.8, 0.2], [0.2, 0.8]]), n_bins=1) == pytest.approx(0.3)
    # 0.8 is the upper edge of (0.7, 0.8], so these two samples are in different bins.
    assert ece([0, 1], convert([[0.8, 0.2], [0.85, 0.15]]), n_bins=10) == pytest.approx(0.525)


@given(seeds, st.integers(1, 20), st.sampled_from(["uniform", "quantile"]))
def test_ece_matches_its_definition(seed, n_bins, strategy):
    rng = np.random.default_rng(seed)
    proba, y = rng.dirichlet([0.5] * 4, 200), rng.integers(4, size=200)
    confidence, is_correct = proba.max(1), proba.argmax(1) == y
    edges = np.linspace(0, 1, n_bins + 1)
    edges = np.r_[0, np.quantile(confidence, edges[1:-1]), 1] if strategy == "quantile" else edges
    bins = [(confidence > a) & (confidence <= b) for a, b in itertools.pairwise(edges)]
    expected = sum(
        b.mean() * abs(is_correct[b].mean() - confidence[b].mean()) for b in bins if b.any()
    )
    assert ece(y, proba, n_bins=n_bins, strategy=strategy) == pytest.approx(expected)
    assert metrics.average_confidence(proba) == pytest.approx(confidence.mean())


def test_labels_name_the_columns():
    proba = [[0.1, 0.2, 0.7], [0.6, 0.2, 0.2]]
    assert ece(["c", "a"], proba, labels=["a", "b", "c"]) == ece([2, 0], proba)
    with pytest.raises(ValueError, match="Pass labels"):
        ece(["c", "a"], proba)


@pytest.mark.parametrize("values", [[2.0, 0.5], [1.5, -0.5], [0.3, 0.3], [np.nan, 1], [-0.1, -2.3]])
def test_invalid_probabilities_raise(values):
    for call in (functools.partial(ece, [0, 1]), metrics.average_confidence):
        with pytest.raises(ValueError, match="sample 1 .*logits"):
            call([[0.5, 0.5], values])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.ood_auroc([1, np.nan], [2]), "uncertainty_in is NaN for sample 1"),
        (lambda: metrics.ood_auroc([1], []), "uncertainty_out"),
        (lambda: metrics.aurc([0, 1], [0], [1, 2]), "2, 1 and 2 samples"),
        (lambda: metrics.aurc(["0"], [0], [1]), "strings"),
        (lambda: metrics.ood_fpr([1], [2], tpr=95), "tpr"),
        (lambda: ece([0], [[1, 0]], n_bins=0), "n_bins"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scorers_equal_the_functions_and_take_labels_from_a_loader(name):
    clf, mask = get_fitted_estimator(name), Y_TEST != 7  # As in a fold that lacks a class.
    x, y = X_TEST[mask], Y_TEST[mask]
    proba, predictions = clf.predict_proba(x), (y, clf.predict(x), clf.predict_uncertainty(x))
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 16, shuffle=True)
    ood_scorer = functools.partial(metrics.ood_auroc_scorer, X_out=NOISE)
    for scorer, expected in {
        metrics.neg_ece_scorer: -ece(y, proba),
        metrics.neg_aurc_scorer: -metrics.aurc(*predictions),
        metrics.misclassification_auroc_scorer: metrics.misclassification_auroc(*predictions),
        metrics.neg_log_loss_scorer: -log_loss(y, proba, labels=clf.classes_),
        ood_scorer: metrics.ood_auroc(predictions[2], clf.predict_uncertainty(NOISE)),
    }.items():
        assert scorer(clf, x, y) == pytest.approx(expected)
        assert scorer(clf, loader, None) == pytest.approx(expected)
