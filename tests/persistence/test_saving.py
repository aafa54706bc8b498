"""Round trips through save and load."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import posthoc_uq as uq
from posthoc_uq.ood.selection import SCORES
from posthoc_uq.persistence.container import read_container
from tests.support import (
    ESTIMATORS,
    PIXELS,
    X_TEST,
    Y_TEST,
    X,
    Y,
    assert_close,
    collect_outputs,
    create_network,
    fit_without_warnings,
    get_fitted_estimator,
)

FEATURES = X.reshape(len(X), -1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.uq"


def save_and_load(estimator, path, backbone=None):
    uq.save(estimator, path)
    return uq.load(path, backbone)


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True)


def test_new_process_reproduces_outputs_without_unpickling(tmp_path):
    for name in ESTIMATORS:
        uq.save(get_fitted_estimator(name), tmp_path / f"{name}.uq")
        joblib.dump(get_fitted_estimator(name), tmp_path / f"{name}.joblib")
    torch.save([create_network(0), create_network(1)], tmp_path / "models.pt")
    code = """
import os, sys, joblib, numpy, torch
from posthoc_uq import load
from tests.support import ESTIMATORS, PIXELS, collect_outputs
os.chdir(sys.argv[1])
models, events = torch.load("models.pt", weights_only=False), []
sys.addaudithook(lambda event, _: event == "pickle.find_class" and events.append(event))
outputs = {name: collect_outputs(load(f"{name}.uq", models), PIXELS[:99]) for name in ESTIMATORS}
assert not events
for name in ESTIMATORS:
    numpy.save(name, [outputs[name], collect_outputs(joblib.load(f"{name}.joblib"), PIXELS[:99])])
"""
    result = run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr.decode()
    for name in ESTIMATORS:
        for actual in np.load(tmp_path / f"{name}.npy"):
            assert_close(actual, collect_outputs(get_fitted_estimator(name), PIXELS[:99]))


def test_loaded_estimator_supports_save_and_fit(path):
    original = get_fitted_estimator("sdc")
    loaded = save_and_load(original, path, create_network())
    assert (loaded.n_epochs_, loaded.pooling_) == (original.n_epochs_, original.pooling_)
    assert torch.equal(loaded.get_masks(3)[0], original.get_masks(3)[0])
    for actual in (save_and_load(loaded, path, create_network()), clone(loaded).fit(X, Y)):
        assert_close(collect_outputs(actual, X_TEST), collect_outputs(original, X_TEST))


@pytest.mark.parametrize("method", SCORES)
def test_every_score_is_restored(method, path):
    detector = uq.OODDetector(create_network(), method=SCORES[method]()).fit(X, Y)
    loaded = save_and_load(detector, path, create_network())
    np.testing.assert_allclose(loaded.score_samples(X), detector.score_samples(X))


def test_top_label_calibrator_is_restored(path):
    inner = uq.SoftmaxClassifier(create_network())
    clf = uq.CalibratedClassifier(inner, method="top_label").fit(X, Y)
    loaded = save_and_load(clf, path, create_network())
    assert_close(loaded.predict_proba(X_TEST), clf.predict_proba(X_TEST))


def test_parameter_with_integer_keys_is_restored(path):
    clf = uq.SelectiveClassifier(uq.SoftmaxClassifier(create_network()), min_recall={3: 0.8})
    loaded = save_and_load(fit_without_warnings(clf, X, Y), path, create_network())
    assert loaded.min_recall == {3: 0.8}
    assert (loaded.accept(X_TEST) == clf.accept(X_TEST)).all()


def test_frozen_estimator_and_its_training_fingerprints_are_restored(path):
    inner = get_fitted_estimator("sdc")
    clf = uq.ConformalClassifier(FrozenEstimator(inner)).fit(X_TEST, Y_TEST)
    loaded = save_and_load(clf, path, create_network())
    assert (loaded.predict_set(X) == clf.predict_set(X)).all()
    assert loaded.estimator_ is loaded.estimator
    actual, expected = loaded.predictor_.training_samples, inner.predictor_.training_samples
    assert torch.equal(actual.content_hashes, expected.content_hashes)


def test_fitted_state_of_parameter_is_not_saved(path):
    model = create_network()
    inner = uq.SoftmaxClassifier(model).fit(X, Y)
    model.fc2.bias.data += 1
    clf = uq.CalibratedClassifier(inner).fit(X, Y)
    assert_close(save_and_load(clf, path, model).predict_proba(X), clf.predict_proba(X))


@pytest.mark.parametrize("container", [tuple, list])
def test_backbone_with_pair_is_restored(container, path):
    pair = nn.Conv2d(1, 2, 8), nn.Sequential(nn.Flatten(), nn.Linear(2, 3))
    backbone = uq.Backbone(container(pair)).fit(X)
    assert_close(save_and_load(backbone, path, pair).transform(X), backbone.transform(X))


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["a", "b", "c"], np.dtypes.StringDType()),
        np.array(["a" * 5000, "b", "c"]),
        np.array(["a", "b", "\u732b"], object),
        np.array([1, 2, 2**63 + 1], np.uint64),
    ],
    ids=["StringDType", "long", "object", "uint64"],
)
def test_labels_are_restored(classes, path):
    clf = uq.SoftmaxClassifier(uq.Backbone(None, classes=classes)).fit(FEATURES, classes[Y % 3])
    loaded = save_and_load(clf, path)
    assert loaded.predict(FEATURES).tolist() == clf.predict(FEATURES).tolist()
    assert loaded.backbone.classes.dtype == classes.dtype


def test_float64_features_load_on_device_without_float64(path, monkeypatch):
    x = FEATURES.astype(np.float64)
    clf = fit_without_warnings(uq.AutoUQClassifier(None, max_error=0.1), x, Y)
    monkeypatch.setattr("posthoc_uq.persistence.deserializer.supports_float64", lambda _: False)
    loaded = save_and_load(clf, path)
    postprocessor = loaded.predictor_.postprocessor
    assert {tensor.dtype for tensor in postprocessor.sampler.parameters()} == {torch.float32}
    assert postprocessor.rules["accept"].threshold.dtype == torch.float64
    assert_close(loaded.predict_proba(x), clf.predict_proba(x))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_no_input_image_is_saved_or_pickled(name, path):
    uq.save(get_fitted_estimator(name), path)
    for content in (path.read_bytes(), pickle.dumps(get_fitted_estimator(name))):
        assert not any(image.tobytes() in content for image in (X[0], X[-1], PIXELS[0]))


@pytest.mark.parametrize("has_identity_trunk", [False, True])
@pytest.mark.parametrize(
    ("estimator_class", "method", "expected"),
    [
        (uq.OODDetector, "auto", False),
        (uq.AutoUQClassifier, "auto", False),
        (uq.OODDetector, "knn", True),
    ],
)
def test_only_explicit_knn_stores_inputs(
    estimator_class, method, expected, has_identity_trunk, path
):
    backbone = uq.Backbone(nn.Linear(64, 10) if has_identity_trunk else None, head="new")
    uq.save(fit_without_warnings(estimator_class(backbone, method=method), FEATURES, Y), path)
    inputs = nn.functional.normalize(torch.tensor(FEATURES))
    matrices = [x for x in read_container(path).tensors.values() if x.shape[1:] == (64,)]
    similarities = nn.functional.normalize(torch.cat(matrices)) @ inputs.T
    assert (similarities.max().item() > 0.9999) == expected


def test_machine_options_come_from_load(path, tmp_path):
    backbone = uq.Backbone(create_network(), cache=tmp_path / "cache", batch_size=7)
    uq.save(uq.SoftmaxClassifier(backbone).fit(X[:20]), path)
    assert tmp_path.name.encode() not in path.read_bytes()
    assert uq.load(path, create_network()).backbone_.get_params()["cache"] is True
    loaded = uq.load(path, uq.Backbone(create_network(), cache=tmp_path / "other", batch_size=3))
    assert (loaded.backbone_.cache, loaded.backbone_.batch_size) == (tmp_path / "other", 3)
    assert not (tmp_path / "other").exists()


def test_unsupported_and_unfitted_estimators_are_rejected(path):
    path.write_bytes(b"previous")
    pipeline = make_pipeline(StandardScaler(), uq.SoftmaxClassifier())
    for inner in (LogisticRegression(), pipeline):
        for estimator in (inner, uq.CalibratedClassifier(inner)):
            with pytest.raises(TypeError, match=f"cannot write a {type(inner).__name__}"):
                uq.save(estimator.fit(FEATURES, Y), path)
    with pytest.raises(NotFittedError):
        uq.save(uq.SDCClassifier(), path)
    assert path.read_bytes() == b"previous"


@pytest.mark.skipif(sys.platform != "linux", reason="uses RLIMIT_FSIZE")
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["write_error", "killed"])
def test_interrupted_save_preserves_previous_file(handler, path):
    path.write_bytes(b"previous")
    code = f"""
import resource, signal, sys, numpy, posthoc_uq
clf, save = posthoc_uq.SoftmaxClassifier("logits").fit(numpy.eye(50)), posthoc_uq.save
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
save(clf, sys.argv[1])
"""
    result = run_python(code, path)
    assert result.returncode < 0 if handler == "SIG_DFL" else b"File too large" in result.stderr
    assert path.read_bytes() == b"previous"
    assert handler == "SIG_DFL" or list(path.parent.iterdir()) == [path]
