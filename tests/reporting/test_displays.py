"""The data that each display plots."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from torch.utils.data import DataLoader, TensorDataset

import posthoc_uq as uq
from posthoc_uq import metrics
from tests.support import (
    NOISE,
    PIXELS,
    X_TEST,
    Y_TEST,
    X,
    Y,
    assert_close,
    get_fitted_estimator,
    write_image_directory,
)


def test_reliability_diagram_matches_calibration_curve():
    clf, (_, ax) = get_fitted_estimator("softmax"), plt.subplots()
    proba = clf.predict_proba(X_TEST)
    accuracy, confidence = calibration_curve(
        proba.argmax(1) == Y_TEST, proba.max(1), n_bins=15, strategy="uniform"
    )
    for display in (
        uq.ReliabilityDisplay.from_estimator(clf, X_TEST, Y_TEST, ax=ax, name="$\\broken{$"),
        uq.ReliabilityDisplay.from_predictions(Y_TEST, proba, ax=ax),
    ):
        assert display.ax_ is ax and display.counts.sum() == len(Y_TEST)
        assert_close(display.line_.get_data(), [confidence, accuracy], 1e-9)
        display.figure_.canvas.draw()


def test_risk_coverage_curve_matches_error_rate_and_aurc():
    clf = get_fitted_estimator("sdc")
    display = uq.RiskCoverageDisplay.from_estimator(clf, X_TEST, Y_TEST)
    assert_close(display.line_.get_xydata()[-1], [100, 100 * (1 - clf.score(X_TEST, Y_TEST))])
    assert display.aurc == pytest.approx(-metrics.neg_aurc_scorer(clf, X_TEST, Y_TEST))


def test_histograms_have_three_groups():
    clf = get_fitted_estimator("sdc")
    display = uq.UncertaintyHistogramDisplay.from_estimator(clf, X_TEST, Y_TEST, X_out=NOISE)
    error_count = (clf.predict(X_TEST) != Y_TEST).sum()
    legend = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert legend == [
        f"correct ({len(Y_TEST) - error_count})",
        f"misclassified ({error_count})",
        "out-of-distribution (100)",
    ]
    assert list(display.groups) == ["right", "wrong", "unfamiliar"]


@pytest.mark.parametrize("form", ["pixels", "paths", "directory", "loader"])
def test_image_grid_shows_the_most_uncertain_images(form, tmp_path):
    order = np.argsort(Y[:60], kind="stable")
    paths = write_image_directory(tmp_path, PIXELS[order], Y[order])
    loader = DataLoader(TensorDataset(torch.tensor(PIXELS[order])), 7, shuffle=True)
    source = {"pixels": PIXELS[order], "paths": paths, "directory": tmp_path, "loader": loader}[
        form
    ]
    display = uq.ImageGridDisplay.from_estimator(get_fitted_estimator("sdc"), source, n_images=5)
    expected = np.argsort(-get_fitted_estimator("sdc").predict_uncertainty(X[order]))[:5]
    assert display.rows.tolist() == expected.tolist()
    for image, index in zip(display.images, order[expected]):
        assert (np.asarray(image)[::20, ::20, 0] == PIXELS[index]).all()


def test_image_grid_rescales_preprocessed_images_and_rejects_features():
    (image,) = uq.ImageGridDisplay.from_predictions(2 * X[:1] - 1, [0.5]).images
    assert_close(np.asarray(image)[::20, ::20, 0], 255 * X[0, 0] / X[0].max(), 1)
    with pytest.raises(ValueError, match="must contain images"):
        uq.ImageGridDisplay.from_predictions(np.zeros((1, 5)), [0.5])
