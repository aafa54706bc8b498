"""CORE against its formula in NumPy, and the default fusion for few samples per class."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.metrics import roc_auc_score

import posthoc_uq as uq
from posthoc_uq.ood.scores.core import COREScorer
from posthoc_uq.ood.scores.logit_cosine import LogitCosineScorer
from tests.support import assert_close, create_linear, fit_without_warnings

CLASS_COUNT = 100
_rng = np.random.default_rng(0)
W, B = _rng.normal(size=(CLASS_COUNT, 64)) / 4, _rng.normal(size=CLASS_COUNT) / 4
LABELS = _rng.integers(CLASS_COUNT, size=2000)
FEATURES = np.maximum(4 * W[LABELS] + 0.5 * _rng.normal(size=(2000, 64)), 0).astype(np.float32)
X_TEST, X_OUT = FEATURES[-200:], _rng.permuted(FEATURES[-200:], axis=1)


def create_backbone():
    return uq.Backbone(create_linear(W, B.tolist()), head="pretrained")


def compute_auroc(detector, x_out):
    scores = detector.predict_uncertainty(np.vstack([X_TEST, x_out]))
    return roc_auc_score(np.arange(len(scores)) >= len(X_TEST), scores)


def compute_terms(x, train_features, y, overall_mean):
    """Return the energy and minus the residual cosine of the sample `x`."""
    logits = W @ x + B
    predicted_class = logits.argmax()
    axis = W[predicted_class] / np.linalg.norm(W[predicted_class])
    class_mean = np.vstack([train_features[y == predicted_class], overall_mean]).mean(0)
    residual, prototype = (vector - (vector @ axis) * axis for vector in (x, class_mean))
    cosine = residual @ prototype / np.linalg.norm(residual) / np.linalg.norm(prototype)
    return -special.logsumexp(logits), -cosine


@pytest.mark.parametrize(("sample_count", "has_missing_classes"), [(60, True), (900, False)])
def test_core_matches_its_formula(sample_count, has_missing_classes):
    features, y = FEATURES[:sample_count], LABELS[:sample_count].copy()
    y[::7] = (y[::7] + 1) % CLASS_COUNT  # Labels that differ from the predicted class.
    assert (len(set(y)) < CLASS_COUNT) == has_missing_classes
    mean = features.mean(0)
    leave_one_out_terms = [
        compute_terms(x, np.delete(features, index, 0), np.delete(y, index), mean)
        for index, x in enumerate(features)
    ]
    terms = np.array([compute_terms(x, features, y, mean) for x in X_OUT])
    expected = stats.zmap(terms, np.array(leave_one_out_terms)).mean(1)
    detector = uq.OODDetector(create_backbone(), method="core").fit(features, y, X_cal=X_OUT)
    assert_close(detector.predict_uncertainty(X_OUT), expected)


@pytest.mark.parametrize("method", ["core", "logit_cosine"])
def test_scores_are_finite_for_one_fitting_sample_and_zero_features(method):
    detector = uq.OODDetector(create_backbone(), method=method).fit(FEATURES[:1], X_cal=X_TEST)
    x = np.vstack([FEATURES[:2], np.zeros_like(FEATURES[:1])])
    assert np.isfinite(detector.predict_uncertainty(x)).all()


def test_few_sample_default_detects_outliers_with_low_and_high_confidence():
    detector = uq.OODDetector(create_backbone()).fit(FEATURES[:250], LABELS[:250])
    assert compute_auroc(detector, X_OUT) > 0.95
    direction = np.zeros(64, np.float32)
    direction[0] = -1  # In-distribution features are nonnegative.
    assert compute_auroc(detector, X_TEST + 30 * direction) > 0.85  # 0.73 without Mahalanobis.


def test_few_sample_default_is_saved_and_exported(tmp_path):
    classifier = uq.AutoUQClassifier(create_backbone(), method="softmax")
    fit_without_warnings(classifier, FEATURES[:250], LABELS[:250])
    x = np.vstack([X_TEST[:20], X_OUT[:20]])
    expected = classifier.detector_.p_values(x)

    uq.save(classifier, tmp_path / "classifier.uq")
    loaded = uq.load(tmp_path / "classifier.uq", create_linear(W, B.tolist()))
    assert_close(loaded.detector_.p_values(x), expected, 0)

    module = uq.to_module(classifier)
    assert {COREScorer, LogitCosineScorer} <= {type(child) for child in module.modules()}
    path, shapes = tmp_path / "model.onnx", ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module, (torch.from_numpy(x[:4]),), dynamic_shapes=shapes)
    torch.onnx.export(program, f=path, dynamo=True, verbose=False)
    outputs = pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"x": x})
    assert_close(outputs[module(torch.from_numpy(x))._fields.index("ood_p_value")], expected)
