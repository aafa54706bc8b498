"""The label noise model, on simulated labels whose posterior is known, and in the report."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

import posthoc_uq as uq
from posthoc_uq.inference.label_noise import describe_label_noise, score_labels
from tests.support import PIXELS, PREPROCESS, Y, create_network, write_image_directory


def simulate_labels(transitions, sample_count, seed, margin=3.0):
    """Return exact class probabilities of Gaussian classes, true classes and noisy labels."""
    rng, class_count = np.random.default_rng(seed), len(transitions)
    classes = rng.integers(0, class_count, sample_count)
    x = rng.standard_normal((sample_count, class_count)) + margin * np.eye(class_count)[classes]
    labels = (rng.random((sample_count, 1)) > transitions[classes].cumsum(1)).sum(1)
    return softmax(margin * x, axis=1), classes, labels


def create_transitions(kind, rate, class_count=5):
    identity = np.eye(class_count)
    errors = (1 - identity) / (class_count - 1) if kind == "uniform" else np.roll(identity, 1, 1)
    return (1 - rate) * identity + rate * errors


def to_tensors(proba, labels):
    return torch.from_numpy(np.log(proba)), torch.from_numpy(labels)


@pytest.mark.parametrize("kind", ["uniform", "pair"])
@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_score_matches_bayes_posterior_at_any_temperature(kind, temperature):
    transitions = create_transitions(kind, 0.2)
    proba, classes, labels = simulate_labels(transitions, 4000, 0)
    joint = proba * transitions[:, labels].T
    expected = 1 - joint[np.arange(len(labels)), labels] / joint.sum(1)
    result = score_labels(*to_tensors(softmax(np.log(proba) / temperature, axis=1), labels))
    assert np.abs(result.scores - expected).mean() < 0.02
    assert result.noise_rate == pytest.approx(np.mean(classes != labels), abs=0.025)


@pytest.mark.parametrize("seed", range(5))
def test_scores_do_not_depend_on_order_of_samples_or_classes(seed):
    rng = np.random.default_rng(seed)
    proba, _, labels = simulate_labels(create_transitions("pair", 0.1), 300, seed)
    order, columns = rng.permutation(300), rng.permutation(5)
    permuted = to_tensors(proba[order][:, columns], np.argsort(columns)[labels[order]])
    expected = score_labels(*to_tensors(proba, labels)).scores[order]
    np.testing.assert_allclose(score_labels(*permuted).scores, expected, atol=1e-3)


@pytest.mark.parametrize("logits", [[[0.0, -1e4]], [[0.0, 0.0]], [[-1e4, 0.0]] * 3, [[0.0]]])
def test_extreme_probabilities_give_valid_scores(logits):
    result = score_labels(torch.tensor(logits).log_softmax(1), torch.zeros(len(logits), dtype=int))
    assert ((result.scores >= 0) & (result.scores <= 1)).all()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("rate", "margin", "max_error", "is_reason"),
    [(0.06, 3, 0.02, True), (0.06, 3, 0.2, False), (0, 3, 0.002, False), (0, 1, 0.02, False)],
)
def test_note_distinguishes_label_noise_from_weak_model(rate, margin, max_error, is_reason, seed):
    proba, _, labels = simulate_labels(create_transitions("uniform", rate), 1000, seed, margin)
    labels[:10] = -1
    note = describe_label_noise(*to_tensors(proba, labels), max_error)
    assert ("of the 990 labels are wrong" in note) if is_reason else note == ""


def test_note_is_empty_without_known_labels():
    assert describe_label_noise(torch.zeros(9, 2), torch.full((9,), -1), 0.02) == ""


@pytest.mark.parametrize("has_noise", [False, True])
def test_report_lists_label_errors_and_names_them_as_reason(has_noise, tmp_path):
    is_wrong = has_noise & (np.arange(400) % 8 == 0)
    labels = np.where(is_wrong, (Y[400:] + 1 + np.arange(400) % 9) % 10, Y[400:])
    paths = np.array(write_image_directory(tmp_path / "test", PIXELS[400:], labels), str)
    methods = {
        "softmax": uq.SoftmaxClassifier(uq.Backbone(create_network(), preprocess=PREPROCESS))
    }
    result = uq.compare(
        methods, (PIXELS[:400], Y[:400].astype(str)), tmp_path / "test", n_bootstrap=20
    )
    assert any("Label errors are the likely reason" in s for s in result.answer) == has_noise
    issues = result.label_issues
    assert issues.columns.tolist() == ["label", "suggested_label", "score"]
    assert issues.score.is_monotonic_decreasing
    assert len(set(issues.index) ^ set(paths[is_wrong])) <= 12
    if has_noise:
        result.to_html(tmp_path / "report.html")
        gallery = (tmp_path / "report.html").read_text("utf-8").split('id="label_issues"')[1]
        assert gallery.count("data:image/jpeg") == 18 and issues.index[0][-10:] in gallery
