"""SDC against the equations of its paper, and its defaults against the softmax."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from torch import nn

import posthoc_uq as uq
from posthoc_uq.methods.logit_scale import fit_logit_scale
from posthoc_uq.metrics import neg_aurc_scorer, neg_ece_scorer
from tests.support import (
    X_TEST,
    Y_TEST,
    X,
    Y,
    assert_close,
    compute_softmax,
    create_linear,
    create_network,
    get_fitted_estimator,
)


def compute_reference_draws(clf, features):
    """Return eq. 7, from masked copies of the weights."""
    draws = []
    for m in range(clf.rho):
        x, masks = torch.as_tensor(features), iter(clf.get_masks(m))
        for layer in clf.head_:
            if isinstance(layer, nn.Linear):
                x = x @ (layer.weight * next(masks) * clf.rho / (clf.rho - 1)).T + layer.bias
            else:
                x = layer(x)
        draws.append(x.double().softmax(1).numpy())
    return np.stack(draws, axis=1)


def create_overconfident_network():
    model = create_network()
    for parameter in model.fc2.parameters():
        parameter.data *= 4
    return model


@given(rho=st.integers(2, 13), widths=st.lists(st.integers(2, 30), min_size=2, max_size=4))
def test_draws_match_eq_7_and_each_weight_is_dropped_once(rho, widths):
    layers = [m for pair in itertools.pairwise(widths) for m in (nn.Linear(*pair), nn.Tanh())]
    x = torch.randn(7, widths[0])
    clf = uq.SDCClassifier(nn.Sequential(*layers[:-1]), rho=rho, epochs=0).fit(x)
    assert_close(clf.predict_samples(x), compute_reference_draws(clf, x), 1e-5)
    for masks in zip(*(clf.get_masks(m) for m in range(rho))):
        is_dropped = ~torch.stack(masks)
        assert (is_dropped.sum(0) == 1).all()
        assert np.ptp(is_dropped.sum((1, 2)).numpy()) <= 1


def test_wide_head_matches_eq_7():
    x = torch.randn(100, 515)
    head = nn.Sequential(nn.Linear(515, 303), nn.ReLU(), nn.Linear(303, 201))
    clf = uq.SDCClassifier(head, epochs=0).fit(x)
    assert_close(clf.predict_samples(x), compute_reference_draws(clf, x), 1e-6)


def test_fine_tuned_head_matches_eq_7_and_alpha_matches_eq_4():
    clf = uq.SDCClassifier(create_network(), schedule="paper", epochs=2).fit(X, Y)
    draws = clf.predict_samples(X_TEST)
    assert clf.n_epochs_ == 2 and not torch.equal(clf.head_[0].weight, create_network().fc1.weight)
    assert_close(draws, compute_reference_draws(clf, clf.backbone_.transform(X_TEST)), 1e-5)
    mean, variance = draws.mean(1), draws.var(1, ddof=1)
    alpha = (mean * (mean * (1 - mean) / variance - 1)).clip(1e-8, 1e12)
    np.testing.assert_allclose(clf.predict_dirichlet(X_TEST), alpha, rtol=1e-4)
    np.testing.assert_allclose(
        clf.predict_uncertainty(X_TEST[:20], "differential_entropy"),
        [stats.dirichlet(row).entropy() for row in alpha[:20]],
        rtol=1e-4,
    )


@pytest.mark.parametrize("pooling", ["probability", "logit"])
def test_logit_scale_minimizes_pooled_log_loss(pooling):
    rng = np.random.default_rng(0)
    mean_logits = 3 * rng.normal(size=(4000, 1, 6))
    targets = (mean_logits[:, 0] / 2 + rng.gumbel(size=(4000, 6))).argmax(1)
    logits = mean_logits + rng.normal(size=(4000, 5, 6))

    def compute_loss(scale):
        draws = scale * (logits.mean(1, keepdims=True) if pooling == "logit" else logits)
        return -np.log(special.softmax(draws, axis=2).mean(1)[range(4000), targets]).mean()

    actual = fit_logit_scale(torch.tensor(logits), torch.tensor(targets), pooling)
    assert actual == pytest.approx(optimize.minimize_scalar(compute_loss, (0.2, 1)).x, rel=0.01)


def test_scale_is_folded_into_head_and_calibrates_overconfident_model():
    model = create_overconfident_network()
    clf, softmax = (kind(model).fit(X, Y) for kind in (uq.SDCClassifier, uq.SoftmaxClassifier))
    assert clf.logit_scale_ < 0.4
    expected = compute_reference_draws(clf, clf.backbone_.transform(X_TEST))
    assert_close(clf.predict_samples(X_TEST), expected, 1e-5)
    assert -neg_ece_scorer(clf, X_TEST, Y_TEST) < -neg_ece_scorer(softmax, X_TEST, Y_TEST) / 2


@pytest.mark.parametrize("options", [{"epochs": 0}, {"schedule": "paper", "epochs": 1}])
def test_paper_settings_have_no_scale_and_pool_probabilities(options):
    clf = uq.SDCClassifier(create_overconfident_network(), **options).fit(X, Y)
    assert (clf.logit_scale_, clf.pooling_) == (1, "probability")
    assert_close(clf.predict_proba(X_TEST), clf.predict_samples(X_TEST).mean(1), 1e-6)


def test_scale_stays_one_on_memorized_samples():
    y = np.arange(1000) % 4
    x = (np.random.default_rng(0).normal(size=(1000, 4)) + 12 * np.eye(4)[y]).astype("f")
    assert uq.SDCClassifier(create_linear(np.eye(4).tolist())).fit(x, y).logit_scale_ == 1


def test_auto_pooling_selects_logits_if_mask_noise_dominates():
    rng, weight = np.random.default_rng(0), np.eye(4, 6)
    weight[:, 4:] = [6, 6]  # These inputs cancel in the softmax, but not under a mask.
    x = rng.normal(size=(3000, 6)).astype("f") * 3
    y = (x[:, :4] + rng.gumbel(size=(3000, 4))).argmax(1)
    head = create_linear(weight.tolist())
    clf = uq.SDCClassifier(head).fit(x, y)
    assert clf.pooling_ == "logit"
    assert_close(clf.predict_proba(x), compute_softmax(clf.head_, x), 1e-4)


def test_default_keeps_accuracy_and_aurc():
    sdc, softmax = (get_fitted_estimator(name) for name in ("sdc", "softmax"))
    assert sdc.score(X_TEST, Y_TEST) >= softmax.score(X_TEST, Y_TEST) - 0.005
    assert neg_aurc_scorer(sdc, X_TEST, Y_TEST) >= 1.15 * neg_aurc_scorer(softmax, X_TEST, Y_TEST)


def test_default_fine_tunes_on_shifted_images():
    x, x_test = np.roll(X, 1, 3), np.roll(X_TEST, 1, 3)
    backbone = uq.Backbone(create_network(), head="pretrained")
    tuned, original = (uq.SDCClassifier(backbone, epochs=n).fit(x, Y) for n in ("auto", 0))
    assert tuned.n_epochs_ > 0 == original.n_epochs_
    assert tuned.score(x_test, Y_TEST) > original.score(x_test, Y_TEST) + 0.03


def test_divergent_learning_rate_keeps_original_head():
    clf = uq.SDCClassifier(create_network(), learning_rate=10.0).fit(X, Y)
    assert clf.n_epochs_ == 0 and torch.equal(clf.head_[0].weight, create_network().fc1.weight)


def test_class_missing_from_y_keeps_its_recall():
    clf, sevens = uq.SDCClassifier(create_network()).fit(X[Y != 7], Y[Y != 7]), X_TEST[Y_TEST == 7]
    expected_recall = np.mean(compute_softmax(create_network(), sevens).argmax(1) == 7)
    assert np.mean(clf.predict(sevens) == 7) >= expected_recall - 0.02


def test_random_state_determines_masks():
    masks = [
        uq.SDCClassifier(create_network(), epochs=0, random_state=seed).fit(X).get_masks(0)[0]
        for seed in (0, 0, 1)
    ]
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])


def test_dropconnect_layer_is_unbiased_in_training_and_linear_in_eval():
    layer, x = uq.DropConnectLinear(200, 50, rho=4), torch.eye(200)
    masked_weight = (layer(x) - layer.bias).detach().T
    is_kept = masked_weight.abs() > 1e-7
    assert is_kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_close(masked_weight[is_kept], layer.weight.detach()[is_kept] * 4 / 3, 1e-6)
    assert not torch.equal(layer(x), layer(x))
    assert_close(layer.eval()(x).detach(), (layer.weight.T + layer.bias).detach(), 1e-6)


def test_network_of_dropconnect_layers_is_split():
    model = nn.Sequential(uq.DropConnectLinear(4, 9), nn.ReLU(), uq.DropConnectLinear(9, 3))
    clf = uq.SDCClassifier(model, epochs=0).fit(torch.rand(5, 4))
    assert [mask.shape for mask in clf.get_masks(0)] == [(9, 4), (3, 9)]
