"""MC dropout against torch's dropout, and Laplace against the exact posterior."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import posthoc_uq as uq
from posthoc_uq.methods import laplace, mc_dropout
from tests.support import (
    X_TEST,
    Y_TEST,
    SampleCounter,
    X,
    Y,
    assert_close,
    compute_softmax,
    create_linear,
    create_network,
)


def test_mc_dropout_matches_torch_dropout():
    model, x, draw_count = create_network(), torch.tensor(X_TEST[:30]), 5000
    with torch.no_grad():
        draws = model.apply_head(
            F.dropout(model.apply_trunk(x).expand(draw_count, -1, -1), 0.3)
        ).softmax(2)
    actual = uq.MCDropoutClassifier(model, rate=0.3, n_samples=draw_count).fit(X).predict_samples(x)
    error = np.sqrt((actual.var(1) + draws.var(0).numpy()) / draw_count)
    assert (np.abs(actual.mean(1) - draws.mean(0).numpy()) <= 4.5 * error + 2e-4).all()


@pytest.mark.parametrize(
    ("noise", "variance"), [("bernoulli", 1 / 4), ("gaussian", 1 / 4), ("cascade", 9 / 16)]
)
def test_noise_has_unit_mean_and_expected_variance(noise, variance):
    classifier = uq.MCDropoutClassifier(
        create_linear([[1], [0]]), rate=0.2, n_samples=10_000, noise=noise
    )
    draws = classifier.fit([[1.0]]).predict_samples([[1.0]])[0]
    masks = np.log(draws[:, 0] / draws[:, 1])
    assert_close([masks.mean(), masks.var()], [1, variance], 0.025)


def test_folded_masks_match_unfolded_masks(monkeypatch):
    folded = uq.MCDropoutClassifier(create_network()).fit(X).predict_samples(X_TEST)
    monkeypatch.setattr(mc_dropout, "_MAX_FOLDED_WEIGHTS", 0)
    assert_close(
        uq.MCDropoutClassifier(create_network()).fit(X).predict_samples(X_TEST), folded, 1e-5
    )


def test_zero_rate_matches_the_model():
    classifier = uq.MCDropoutClassifier(create_network(), rate=0).fit(X)
    assert_close(classifier.predict_proba(X_TEST), compute_softmax(create_network(), X_TEST), 1e-5)


def sample_exact_posterior(layer, x_fit, x, prior):
    """Draw probabilities under the full Hessian of the last layer, from autograd."""

    def compute_logits(theta, features):
        return F.pad(features.double(), (0, 1), value=1.0) @ theta.view(layer.out_features, -1).T

    theta = torch.cat([layer.weight, layer.bias[:, None]], 1).detach().double().flatten()
    hessian = torch.autograd.functional.hessian(
        lambda t: compute_logits(t, x_fit).logsumexp(1).sum(), theta
    )
    precision = hessian + prior * torch.eye(len(theta))
    posterior = torch.distributions.MultivariateNormal(theta, precision_matrix=precision)
    return torch.vmap(lambda t: compute_logits(t, x))(posterior.sample((40_000,))).softmax(2)


@pytest.mark.parametrize("sample_count", [3, 60])  # With three samples, the Hessian is singular.
def test_laplace_matches_the_exact_posterior(sample_count):
    layer, x_fit, x = nn.Linear(5, 3), torch.randn(sample_count, 5), 2 * torch.randn(20, 5)
    layer.weight.data *= 0.4  # The Kronecker form is exact where all probabilities are equal.
    exact = sample_exact_posterior(layer, x_fit, x, prior=2.0)
    classifier = uq.LaplaceClassifier(layer, prior_precision=2.0, n_samples=10_000).fit(x_fit)
    assert_close(classifier.predict_proba(x), exact.mean(0), 0.015)
    assert_close(classifier.predict_samples(x).std(1), exact.std(0), 0.015)


def test_diagonal_laplace_approximates_the_full_factor(monkeypatch):
    layer, x = nn.Linear(5, 40), torch.randn(300, 5)
    classifier = uq.LaplaceClassifier(layer, prior_precision=1.0, n_samples=2000)
    full = classifier.fit(x).predict_uncertainty(x, "mutual_information")
    monkeypatch.setattr(laplace, "MAX_RANK", 10)
    np.testing.assert_allclose(
        classifier.fit(x).predict_uncertainty(x, "mutual_information"), full, 0.1
    )


@pytest.mark.parametrize("sample_count", [15, 800])
def test_automatic_prior_preserves_accuracy(sample_count):
    model_accuracy = np.mean(compute_softmax(create_network(), X_TEST).argmax(1) == Y_TEST)
    assert (
        uq.LaplaceClassifier(create_network()).fit(X[:sample_count]).score(X_TEST, Y_TEST)
        >= model_accuracy - 0.02
    )


INVALID_PARAMETERS = {
    uq.SDCClassifier: {
        "rho": [1, 2.5, True, 1001],
        "schedule": ["fast"],
        "epochs": [-1],
        "learning_rate": [0, np.nan],
        "batch_size": [0],
    },
    uq.MCDropoutClassifier: {"rate": [1, -0.1], "n_samples": [0, 10_001], "noise": ["uniform"]},
    uq.LaplaceClassifier: {"prior_precision": [0, "best"], "n_samples": [1.5]},
    uq.EnsembleClassifier: {"pooling": ["mean"], "max_members": [0]},
    uq.MMCDClassifier: {"rate": [2], "pooling": [None], "random_state": ["x"]},
    uq.MCAClassifier: {"align": ["yes"], "max_members": [1]},
    uq.OODDetector: {"method": ["odin", []], "false_alarm_rate": [5], "calibration_size": [1.5]},
    uq.CalibratedClassifier: {
        "method": ["isotonic"],
        "calibration_size": [0],
        "assume_held_out": ["yes"],
    },
    uq.ConformalClassifier: {"coverage": [90, 1], "conformity": ["thr"], "per_class": ["yes"]},
    uq.SelectiveClassifier: {"max_error": [0], "confidence_level": [1]},
    uq.AutoUQClassifier: {"coverage": [0], "max_error": [2], "false_alarm_rate": [-1]},
}


@pytest.mark.parametrize(
    ("estimator_class", "name", "value"),
    [
        (estimator_class, name, value)
        for estimator_class, parameters in INVALID_PARAMETERS.items()
        for name, values in parameters.items()
        for value in values
    ],
)
def test_invalid_parameter_raises_before_the_trunk_runs(estimator_class, name, value):
    first_arguments = {
        "members": [create_network(0), create_network(1)],
        "estimator": uq.SoftmaxClassifier(create_network()),
    }
    first_argument = first_arguments.get(
        estimator_class.__init__.__code__.co_varnames[1], create_network()
    )
    estimator, SampleCounter.count = estimator_class(first_argument, **{name: value}), 0
    with pytest.raises(ValueError, match=f"^{name} must"):
        estimator.fit(X, Y)
    assert SampleCounter.count == 0


@pytest.mark.parametrize(
    "estimator_class", [uq.SDCClassifier, uq.MCDropoutClassifier, uq.LaplaceClassifier]
)
def test_methods_that_need_weights_reject_logits(estimator_class):
    with pytest.raises(ValueError, match="logits have none"):
        estimator_class("logits").fit(np.eye(3), [0, 1, 2])
