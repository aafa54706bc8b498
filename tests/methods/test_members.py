"""The ensemble, MMCD and MCA."""

import numpy as np
import pytest
import torch
from torch import nn

import posthoc_uq as uq
from posthoc_uq.metrics import ood_auroc_scorer
from tests.support import (
    NOISE,
    X_TEST,
    Y_TEST,
    DigitNet,
    SampleCounter,
    X,
    Y,
    assert_close,
    compute_softmax,
    create_network,
)

METHODS = [uq.EnsembleClassifier, uq.MMCDClassifier, uq.MCAClassifier]


def permute_features(model, shift=3):
    """Return the same function, with its features in another order."""
    permuted, order = create_network(), torch.arange(8).roll(shift)
    permuted.conv2.weight.data, permuted.conv2.bias.data = (
        model.conv2.weight[order],
        model.conv2.bias[order],
    )
    permuted.fc1.weight.data = model.fc1.weight.view(24, 8, 4)[:, order].flatten(1)
    return permuted


def test_ensemble_matches_equation_4():
    members = [create_network(0), create_network(1), create_network(2, channel_count=5)]
    expected = np.stack([compute_softmax(member, X_TEST) for member in members], axis=1)
    assert_close(uq.EnsembleClassifier(members).fit(X).predict_samples(X_TEST), expected, 1e-5)


def test_mmcd_matches_mc_dropout_of_each_member():
    members = [create_network(0), create_network(1)]
    draws = uq.MMCDClassifier(members, n_samples=2000).fit(X).predict_samples(X_TEST[:20])
    for member, member_draws in zip(members, np.split(draws, 2, axis=1)):
        individual = uq.MCDropoutClassifier(member, n_samples=2000, random_state=1).fit(X)
        assert_close(member_draws.mean(1), individual.predict_proba(X_TEST[:20]), 0.04)


@pytest.mark.parametrize("pooling", ["probability", "logit"])
def test_unaligned_mca_matches_equation_7(pooling):
    members, x = [create_network(seed) for seed in range(3)], torch.tensor(X_TEST)
    with torch.no_grad():
        pairs = [
            m.apply_head((m.apply_trunk(x) + n.apply_trunk(x)) / 2)
            for m in members
            for n in members
        ]
    logits = torch.stack(pairs, 1)
    pooled = logits.mean(1).softmax(1) if pooling == "logit" else logits.softmax(2).mean(1)
    classifier = uq.MCAClassifier(members, align=False, pooling=pooling).fit(X)
    assert not classifier.aligned_
    assert_close(classifier.predict_samples(x), logits.softmax(2), 1e-5)
    assert_close(classifier.predict_proba(x), pooled, 1e-5)


def test_alignment_inverts_a_feature_permutation():
    classifier = uq.MCAClassifier(
        [create_network(), permute_features(create_network())], align=True
    ).fit(X)
    assert (
        np.abs(classifier.predict_proba(X_TEST) - compute_softmax(create_network(), X_TEST)).mean()
        < 2e-4
    )
    assert np.median(classifier.predict_uncertainty(X_TEST, "feature_disagreement")) < 0.01


@pytest.mark.filterwarnings("error")
def test_auto_aligns_unless_equation_7_matches_the_ensemble():
    assert not uq.MCAClassifier([create_network(), create_network()]).fit(X).aligned_
    assert (
        uq.MCAClassifier([permute_features(create_network(), shift) for shift in range(8)])
        .fit(X)
        .aligned_
    )
    # Equation 7 is accurate for these two members, but underconfident.
    assert uq.MCAClassifier([create_network(0), create_network(1)]).fit(X).aligned_
    assert uq.MCAClassifier([create_network(), create_network(2, channel_count=5)]).fit(X).aligned_


@pytest.mark.parametrize("sample_count", [800, 20])
def test_aligned_mca_preserves_ensemble_accuracy(sample_count):
    members = [create_network(0), create_network(1), create_network(2, channel_count=5)]
    ensemble, mca = (
        estimator_class(members).fit(X[:sample_count]) for estimator_class in METHODS[::2]
    )
    assert mca.score(X_TEST, Y_TEST) >= ensemble.score(X_TEST, Y_TEST) - 0.01


@pytest.mark.parametrize("align", [True, False])
def test_feature_disagreement_detects_ood_samples(align):
    classifier = uq.MCAClassifier([create_network(seed) for seed in range(3)], align=align).fit(X)
    assert ood_auroc_scorer(classifier, X_TEST, X_out=NOISE, measure="feature_disagreement") > 0.95


@pytest.mark.parametrize("estimator_class", METHODS)
def test_pruned_members_are_neither_run_nor_saved(estimator_class, tmp_path):
    inaccurate = create_network(2)
    inaccurate.fc2.weight.data = inaccurate.fc2.weight.data.roll(1, 0)
    members = [
        uq.Backbone(m, head="pretrained")
        for m in (create_network(0), inaccurate, create_network(1))
    ]
    classifier = estimator_class(members, max_members=2).fit(X, Y)
    assert classifier.member_indices_.tolist() == [0, 2]
    SampleCounter.count = 0
    proba = classifier.predict_proba(X_TEST)
    assert SampleCounter.count == 2 * len(X_TEST)
    uq.save(classifier, tmp_path / "model.uq")
    assert_close(
        uq.load(tmp_path / "model.uq", [create_network(0), create_network(1)]).predict_proba(
            X_TEST
        ),
        proba,
    )
    with pytest.raises(ValueError, match="max_members requires y"):
        classifier.fit(X)


@pytest.mark.parametrize("estimator_class", METHODS)
def test_incompatible_members_raise(estimator_class):
    with pytest.raises(ValueError, match="same class count, but member 2 has 4"):
        estimator_class([create_network(0), create_network(1), DigitNet(class_count=4)]).fit(X)
    with pytest.raises(TypeError, match="members must be a list"):
        estimator_class(create_network()).fit(X)


def test_mca_requires_two_members_and_equal_feature_counts():
    with pytest.raises(ValueError, match="at least 2 members; got 1"):
        uq.MCAClassifier([create_network()]).fit(X)
    with pytest.raises(ValueError, match="align=False needs equal feature counts"):
        uq.MCAClassifier([create_network(), create_network(2, channel_count=5)], align=False).fit(X)


def test_members_may_differ_in_preprocessing():
    pixels = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    members = [
        uq.Backbone(
            nn.Sequential(nn.Conv2d(3, 2, size), nn.Flatten(), nn.Linear(2, 3)),
            preprocess={"input_size": (3, size, size), "mean": mean, "std": 0.2},
        )
        for size, mean in ((8, 0.5), (12, 0.1))
    ]
    individual = [
        uq.SoftmaxClassifier(member).fit(pixels).predict_proba(pixels) for member in members
    ]
    assert_close(
        uq.EnsembleClassifier(members).fit(pixels).predict_proba(pixels), np.mean(individual, 0)
    )
