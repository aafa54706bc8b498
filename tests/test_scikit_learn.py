"""The estimators follow scikit-learn's conventions, and work in its meta-estimators."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils.data import DataLoader, TensorDataset

import posthoc_uq as uq
from tests.support import (
    ESTIMATORS,
    X_TEST,
    SampleCounter,
    X,
    Y,
    assert_close,
    create_estimator,
    create_network,
)

FEATURE_ESTIMATORS = [
    *(
        create_estimator(name, [None, None])
        for name in ESTIMATORS
        if name not in ("nested", "auto_members")
    ),
    uq.Backbone(None),
    uq.CalibratedClassifier(LogisticRegression()),
]


def get_expected_failures(estimator):
    reasons = {"check_supervised_y_2d": "Labels of shape (N, 1) are usual in torch: no warning."}
    if isinstance(estimator, uq.Backbone):
        reasons["check_estimators_nan_inf"] = "fit reads one sample; transform rejects NaN."
    return reasons


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(FEATURE_ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_clones_share_the_model_and_its_trunk(name):
    models = [create_network(0), create_network(1)]
    estimator = create_estimator(name, models).fit(X, Y)
    first, second = (e.predictor_.backbones[0] for e in (estimator, clone(estimator).fit(X, Y)))
    assert first.model is second.model is models[0]
    assert first.feature_spec_.trunk is second.feature_spec_.trunk


def test_grid_search_runs_the_trunk_once_per_sample():
    data = uq.as_xy(DataLoader(TensorDataset(torch.tensor(X), torch.tensor(Y)), shuffle=True))
    estimator, scorer = uq.SDCClassifier(create_network()), uq.metrics.neg_aurc_scorer
    search = GridSearchCV(estimator, {"rho": [2, 5, 10, 20]}, scoring=scorer, cv=3)
    SampleCounter.count = 0
    search.fit(*data)
    # A few probe samples verify the split, and each of the 13 fits checks the model with one.
    assert len(X) <= SampleCounter.count <= len(X) + 10 + 13
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    expected = search.best_estimator_.predict_uncertainty(X_TEST)
    assert_close(uq.predict_uncertainty(search, X_TEST), expected)


def test_parallel_cross_validation_equals_sequential():
    estimator, scorer = uq.SDCClassifier(create_network()), uq.metrics.neg_log_loss_scorer
    expected, actual = (
        cross_validate(estimator, X, Y, cv=2, scoring=scorer, n_jobs=n_jobs)["test_score"]
        for n_jobs in (None, 2)
    )
    assert_close(actual, expected)


def test_pipeline_of_backbone_and_classifier():
    pipeline = make_pipeline(uq.Backbone(create_network(), head_layers=1), uq.SDCClassifier())
    assert pipeline.fit(X, Y).score(X, Y) > 0.9
    assert len(pipeline[0].get_feature_names_out()) == 24
    expected = pipeline[-1].predict_uncertainty(pipeline[0].transform(X_TEST), "mutual_information")
    assert_close(uq.predict_uncertainty(pipeline, X_TEST, "mutual_information"), expected)


def test_nested_set_params_equals_the_constructor():
    actual = uq.SDCClassifier(uq.Backbone(create_network()))
    actual.set_params(rho=5, backbone__head_layers=1)
    expected = uq.SDCClassifier(uq.Backbone(create_network(), head_layers=1), rho=5)
    assert_close(*(e.fit(X, Y).predict_samples(X_TEST) for e in (actual, expected)))


def test_imports_are_lazy():
    code = """
import sys, posthoc_uq
assert "torch" not in sys.modules
import torch
model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(8, 2))
posthoc_uq.SDCClassifier(model, epochs=0).fit(torch.rand(4, 1, 4, 4))
print({"timm", "matplotlib"} & set(sys.modules))
print(all(getattr(posthoc_uq, name) for name in posthoc_uq.__all__))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["set()", "True"]
