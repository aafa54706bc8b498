"""Training and calibration samples are disjoint; wrappers nest, and accept any classifier."""

import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import posthoc_uq as uq
from tests.support import (
    PIXELS,
    PREPROCESS,
    X_TEST,
    Y_TEST,
    X,
    Y,
    create_network,
    get_fitted_estimator,
    write_image_directory,
)

WRAPPERS = [uq.CalibratedClassifier, uq.ConformalClassifier, uq.SelectiveClassifier]
# The labels are random, so only a sample that leaked into training can be predicted.
_rng = np.random.default_rng(0)
FEATURES, LABELS = _rng.normal(size=(300, 400)), _rng.integers(2, size=300)
SOURCE_INDICES = np.tile(np.arange(300), 4)
OVERFITTING_CLASSIFIERS = {
    "native": uq.SoftmaxClassifier(),
    "external": KNeighborsClassifier(1),
    "pipeline": make_pipeline(StandardScaler(), uq.SoftmaxClassifier()),
    "nested": uq.CalibratedClassifier(KNeighborsClassifier(1)),
}
DEPENDENT_DATA = {
    "plain": {"X": FEATURES, "y": LABELS},
    "duplicates": {"X": FEATURES[SOURCE_INDICES], "y": LABELS[SOURCE_INDICES]},
    "frame": {"X": pd.DataFrame(FEATURES[SOURCE_INDICES]), "y": LABELS[SOURCE_INDICES]},
    "groups": {
        "X": FEATURES[SOURCE_INDICES] + 0.01 * _rng.normal(size=(1200, 400)),
        "y": LABELS[SOURCE_INDICES],
        "groups": SOURCE_INDICES.astype(str),
    },
    "overlap": {"X": FEATURES, "y": LABELS, "X_cal": FEATURES[:150], "y_cal": LABELS[:150]},
}


@pytest.mark.filterwarnings("ignore:The model is no better than chance")
@pytest.mark.parametrize("data_name", DEPENDENT_DATA)
@pytest.mark.parametrize("inner", OVERFITTING_CLASSIFIERS)
def test_training_samples_never_calibrate(inner, data_name):
    with pytest.warns(UserWarning, match="Nothing will be accepted"):
        classifier = uq.SelectiveClassifier(OVERFITTING_CLASSIFIERS[inner], max_error=0.2).fit(
            **DEPENDENT_DATA[data_name]
        )
    assert not classifier.accept(DEPENDENT_DATA[data_name]["X"]).any()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_all_samples_calibrate_if_nothing_is_trained(is_frozen):
    model = create_network(channel_count=3)  # Too few features for near-duplicate grouping.
    inner = uq.SoftmaxClassifier(model)
    if is_frozen:
        inner = FrozenEstimator(uq.SDCClassifier(model).fit(X, Y))
    classifier = uq.ConformalClassifier(inner).fit(X_TEST[:99], Y_TEST[:99])
    scores = 1 - classifier.predict_proba(X_TEST[:99])[np.arange(99), Y_TEST[:99]]
    assert classifier.threshold_ == pytest.approx(np.sort(scores)[89], abs=1e-6)


@pytest.mark.parametrize("outer", WRAPPERS[1:])
def test_invalid_nesting_raises(outer):
    inner = outer(uq.SoftmaxClassifier(create_network()))
    with pytest.raises(ValueError, match="innermost"):
        uq.CalibratedClassifier(inner).fit(X, Y)
    with pytest.raises(ValueError, match="already has the rule"):
        outer(inner).fit(X, Y)


def test_nested_wrappers_expose_each_rule():
    assert list(get_fitted_estimator("nested").assess(X_TEST))[3:] == ["prediction_set", "accept"]
    assert not hasattr(get_fitted_estimator("conformal"), "accept")
    assert not hasattr(get_fitted_estimator("selective"), "predict_set")


def test_external_pipeline_accepts_a_directory(tmp_path):
    write_image_directory(tmp_path, PIXELS, Y)
    backbone = uq.Backbone(create_network(), preprocess=PREPROCESS)
    pipeline = make_pipeline(backbone, LogisticRegression(max_iter=500))
    classifier = uq.ConformalClassifier(uq.CalibratedClassifier(pipeline)).fit(tmp_path)
    assert classifier.predict_set(X_TEST)[np.arange(len(Y_TEST)), Y_TEST].mean() > 0.87


@pytest.mark.parametrize("estimator_class", WRAPPERS)
def test_missing_or_unknown_labels_raise(estimator_class):
    with pytest.raises(ValueError, match="requires y"):
        estimator_class(uq.SoftmaxClassifier(create_network())).fit(X)
    with pytest.raises(ValueError, match="not among the classes"):
        estimator_class(FrozenEstimator(get_fitted_estimator("softmax"))).fit(X, Y + 1)
