"""A group of dependent samples counts once in every guarantee, through every interface."""

import re

import numpy as np
import pytest
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import posthoc_uq as uq

pytestmark = pytest.mark.filterwarnings("ignore:Nothing will be")


def sample_logits(rng, sample_count, class_count=4):
    """Return logits with an accuracy of about 85 %, and their labels."""
    y = rng.integers(class_count, size=sample_count)
    return 2 * (rng.normal(size=(sample_count, class_count)) + 2.2 * np.eye(class_count)[y]), y


def sample_groups(rng, group_count, group_size, noise=0.02, class_count=4):
    logits, y = sample_logits(rng, group_count, class_count)
    groups = np.repeat(np.arange(group_count), group_size)
    return logits[groups] + noise * rng.normal(size=(len(groups), class_count)), y[groups], groups


TRAIN_LOGITS, TRAIN_Y = sample_logits(np.random.default_rng(1000), 200)
TEST_LOGITS, TEST_Y = sample_logits(np.random.default_rng(1001), 4000)
SOFTMAX = uq.SoftmaxClassifier("logits")
CLASSIFIERS = {
    "native": lambda: SOFTMAX,
    "nested": lambda: uq.CalibratedClassifier(SOFTMAX),
    "external": LogisticRegression,
    "pipeline": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "frozen": lambda: FrozenEstimator(uq.SoftmaxClassifier().fit(TRAIN_LOGITS, TRAIN_Y)),
    "frozen_external": lambda: FrozenEstimator(LogisticRegression().fit(TRAIN_LOGITS, TRAIN_Y)),
}
# Each target needs more calibration samples than these tests have, so a warning gives their count.
ESTIMATORS = {
    **{
        name: lambda create=create: uq.ConformalClassifier(create(), coverage=0.999)
        for name, create in CLASSIFIERS.items()
    },
    "selective": lambda: uq.SelectiveClassifier(SOFTMAX, max_error=0.001),
    "auto": lambda: uq.AutoUQClassifier(
        "logits", coverage=0.999, max_error=0.001, false_alarm_rate=0.001
    ),
    "detector": lambda: uq.OODDetector("logits", method="energy", false_alarm_rate=0.001),
}


def count_independent_samples(estimator, *data, **options):
    """Fit, and return the calibration sample count that every rule's warning reports."""
    with pytest.warns(UserWarning) as records:
        estimator.fit(*data, **options)
    (count,) = set(re.findall(r"there are (\d+)", " ".join(str(r.message) for r in records)))
    return int(count)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("has_groups", [True, False], ids=["groups", "exact_copies"])
def test_group_counts_once_in_every_threshold(name, has_groups):
    x, y, groups = sample_groups(np.random.default_rng(0), 60, 5, noise=0.02 * has_groups)
    groups, estimator = groups if has_groups else None, ESTIMATORS[name]()
    expected = count_independent_samples(estimator, x[::5], y[::5])
    assert count_independent_samples(estimator, x, y, groups=groups) == expected
    options = {"X_cal": x, "y_cal": y, "groups_cal": groups}
    assert count_independent_samples(estimator, TRAIN_LOGITS, TRAIN_Y, **options) == 60


@pytest.mark.parametrize("name", ["native", "external", "frozen", "auto", "detector"])
def test_incomplete_calibration_arguments_raise(name):
    x, y, groups = sample_groups(np.random.default_rng(0), 20, 2)
    with pytest.raises(ValueError, match="as groups_cal"):
        ESTIMATORS[name]().fit(x, y, groups=groups, X_cal=x + 1, y_cal=y)
    with pytest.raises(ValueError, match="groups_cal was passed without X_cal"):
        ESTIMATORS[name]().fit(x, y, groups_cal=groups)


@pytest.mark.parametrize("name", ["nested", "external", "auto"])
def test_groups_of_the_calibration_set_do_not_train(name):
    x, y, groups = sample_groups(np.random.default_rng(0), 20, 2)
    with pytest.raises(ValueError, match="none is left to train on"):
        ESTIMATORS[name]().fit(x, y, groups=groups, X_cal=x + 1, y_cal=y, groups_cal=groups)


def test_groups_reach_a_wrapper_inside_a_pipeline():
    x, y, groups = sample_groups(np.random.default_rng(0), 60, 5)
    pipeline = make_pipeline(StandardScaler(), ESTIMATORS["native"]())
    outer = uq.SelectiveClassifier(pipeline, max_error=0.001, calibration_size=0.5)
    assert count_independent_samples(outer, x, y, groups=groups) == 30


def test_groups_for_a_decision_rule_inside_a_search_raise():
    x, y, groups = sample_groups(np.random.default_rng(0), 60, 5)
    search = GridSearchCV(uq.ConformalClassifier(SOFTMAX), {"coverage": [0.9]}, cv=2)
    with pytest.raises(ValueError, match="GridSearchCV does not pass groups"):
        uq.SelectiveClassifier(search).fit(x, y, groups=groups)


@pytest.mark.parametrize("name", ["native", "frozen_external"])
@pytest.mark.parametrize("has_groups", [True, False], ids=["groups", "exact_copies"])
def test_risk_bound_holds_on_grouped_samples(name, has_groups):
    rng, violations, acceptance_rates = np.random.default_rng(0), [], []
    classifier = uq.SelectiveClassifier(CLASSIFIERS[name](), max_error=0.1)
    for _ in range(40):
        x, y, groups = sample_groups(rng, 150, 15, noise=0.02 * has_groups)
        table = classifier.fit(x, y, groups=groups if has_groups else None).assess(TEST_LOGITS)
        violations.append((table["label"] != TEST_Y)[table["accept"]].mean() > 0.1)
        acceptance_rates.append(table["accept"].mean())
    assert np.mean(violations) <= 0.1 and np.mean(acceptance_rates) > 0.3


def test_coverage_holds_where_easy_groups_are_larger():
    rng, coverages = np.random.default_rng(0), []
    classifier = uq.ConformalClassifier(SOFTMAX, allow_empty=True)
    for _ in range(30):
        x, y = sample_logits(rng, 199)
        groups = np.repeat(np.arange(199), np.where(x.argmax(1) == y, 10, 1))
        classifier.fit(x[groups] + rng.random((len(groups), 1)), y[groups], groups=groups)
        coverages.append(classifier.predict_set(TEST_LOGITS)[np.arange(4000), TEST_Y].mean())
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.015)


def test_temperature_uses_every_sample_of_a_group():
    x, y, groups = sample_groups(np.random.default_rng(0), 60, 5, noise=1)
    classifier = uq.CalibratedClassifier(SOFTMAX)
    expected = classifier.fit(x, y).temperature_
    assert classifier.fit(x, y, groups=groups).temperature_ == expected


@pytest.mark.parametrize(
    ("inner", "feature_count", "expected"),
    [
        (uq.SoftmaxClassifier(), 32, 50),
        (LogisticRegression(), 32, 50),
        (uq.SoftmaxClassifier(), 8, 250),
        (SOFTMAX, 32, 500),
    ],
    ids=["native", "external", "few_features", "logits"],
)
def test_near_duplicates_are_grouped_where_features_identify_samples(
    inner, feature_count, expected
):
    x, y, _ = sample_groups(np.random.default_rng(0), 100, 5, class_count=feature_count)
    classifier = uq.ConformalClassifier(inner, coverage=0.999, calibration_size=0.5)
    assert count_independent_samples(classifier, x, y if inner is SOFTMAX else y % 2) == expected


def test_false_alarm_rate_holds_on_near_duplicates():
    rng, rates = np.random.default_rng(0), []
    for _ in range(8):
        x = np.repeat(rng.normal(size=(130, 32)), 5, axis=0) + 0.02 * rng.normal(size=(650, 32))
        rates.append(np.mean(uq.OODDetector().fit(x).predict(rng.normal(size=(500, 32))) == -1))
    assert 0.01 < np.mean(rates) < 0.09


@pytest.mark.parametrize("name", ["native", "frozen", "frozen_external", "selective", "detector"])
@pytest.mark.parametrize("sampler_name", ["weighted", "subset"])
def test_sampler_yields_each_sample_once_with_its_label_and_group(name, sampler_name):
    x, y, groups = sample_groups(np.random.default_rng(0), 60, 5)
    weights = (groups % 3 > 0) * (1.0 + 20 * (y == 0))
    indices = np.flatnonzero(weights)
    sampler = {
        "weighted": WeightedRandomSampler(weights, 100),
        "subset": SubsetRandomSampler(indices[::-1].tolist()),
    }[sampler_name]
    loader = DataLoader(TensorDataset(torch.tensor(x)), 64, sampler=sampler)
    estimator = ESTIMATORS[name]()
    if name == "frozen_external":  # scikit-learn's classifiers cannot read a dataset.
        pipeline = make_pipeline(uq.Backbone(None), LogisticRegression()).fit(TRAIN_LOGITS, TRAIN_Y)
        estimator.set_params(estimator=FrozenEstimator(pipeline))
    assert count_independent_samples(estimator, loader, y, groups=groups) == 40
    if isinstance(estimator, uq.ConformalClassifier):
        expected = estimator.set_params(coverage=0.8).fit(x[indices], y[indices]).threshold_
        assert estimator.fit(loader, y).threshold_ == pytest.approx(expected)


def test_auto_ignores_the_weights_of_a_sampler():
    x, y = sample_logits(np.random.default_rng(0), 600)
    sampler = WeightedRandomSampler(1.0 + 20 * (y == 0), 600)
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 64, sampler=sampler)
    classifier = uq.AutoUQClassifier("logits", max_error=0.1)
    expected = classifier.fit(x, y).assess(TEST_LOGITS)
    assert classifier.fit(loader).assess(TEST_LOGITS).equals(expected)


def test_integer_and_string_group_ids_match():
    features, y = np.random.default_rng(0).normal(size=(80, 3)), np.arange(80) % 2
    groups = {"groups": np.arange(40), "groups_cal": np.arange(40).astype(str)}
    with pytest.raises(ValueError, match="none is left to train on"):
        uq.ConformalClassifier(uq.SoftmaxClassifier()).fit(
            features[:40], y[:40], X_cal=features[40:], y_cal=y[40:], **groups
        )
