"""Invariants of every estimator, on generated input."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import posthoc_uq as uq
from posthoc_uq._utils.exceptions import LabelError
from tests.support import (
    CLASSIFIERS,
    ESTIMATORS,
    PIXELS,
    PREPROCESS,
    X_TEST,
    X,
    Y,
    assert_close,
    collect_outputs,
    create_estimator,
    create_network,
    fit_without_warnings,
    get_fitted_estimator,
)

for_each_estimator = pytest.mark.parametrize("name", ESTIMATORS)
SEEDS = st.integers(0, 2**16)


@pytest.mark.parametrize("name", CLASSIFIERS)
@given(seed=SEEDS, scale=st.sampled_from([0, 1e-20, 1, 1e3, 1e8]))
def test_probabilities_are_finite_and_sum_to_one(name, seed, scale):
    classifier = get_fitted_estimator(name)
    x = scale * np.random.default_rng(seed).normal(size=(5, 1, 8, 8))
    proba = classifier.predict_proba(x)
    assert proba.min() >= 0
    assert_close(proba.sum(1), 1, 1e-12)
    assert_close(classifier.predict_samples(x).sum(2), 1, 1e-12)
    assert (classifier.predict(x) == classifier.classes_[proba.argmax(1)]).all()
    for measure in classifier.predictor_.postprocessor.get_measures():
        uncertainty = classifier.predict_uncertainty(x, measure)
        assert uncertainty.dtype == np.float64
        assert np.isfinite(uncertainty).all()
        assert measure == "differential_entropy" or uncertainty.min() >= 0


@for_each_estimator
@given(seed=SEEDS, batch_size=st.integers(1, 40))
def test_outputs_are_independent_of_batching_order_and_cache(name, seed, batch_size):
    estimator, indices = get_fitted_estimator(name), np.random.default_rng(seed).permutation(30)
    expected = collect_outputs(estimator, X_TEST[:30])
    uq.clear_cache()
    batches = np.split(X_TEST[indices], range(batch_size, 30, batch_size))
    actual = np.concatenate([collect_outputs(estimator, batch) for batch in batches])
    assert_close(actual, expected[indices])
    assert_close(collect_outputs(estimator, X_TEST[:30]), expected)


@for_each_estimator
@given(start=st.integers(0, 700), sample_count=st.integers(1, 12))
def test_outputs_are_independent_of_the_input_form(name, start, sample_count):
    estimator, indices = get_fitted_estimator(name), slice(start, start + sample_count)
    tensor, expected = torch.tensor(X[indices]), collect_outputs(estimator, X[indices])
    forms = [
        tensor,
        X[indices].astype(np.float64),
        PIXELS[indices, None],
        [Image.fromarray(image) for image in PIXELS[indices]],
        TensorDataset(tensor),
        DataLoader(list(tensor), batch_size=5, shuffle=True, drop_last=True),
        ({"image": batch} for batch in tensor.split(3)),
    ]
    if sample_count not in (3, 4):  # That shape is ambiguous: it could be one color image.
        forms.append(PIXELS[indices])
    for form in forms:
        assert_close(collect_outputs(estimator, form), expected)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("offset", [-30.0, 7.0])
def test_probabilities_are_invariant_to_a_logit_offset(name, offset):
    # Fine-tuning amplifies the float32 rounding of the shifted logits.
    dtype, tolerance = (torch.float64, 1e-6) if name == "auto" else (torch.float32, 1e-3)
    models = [create_network(seed).to(dtype) for seed in (0, 1)]
    expected = create_estimator(name, models).fit(X, Y).predict_proba(X_TEST)
    for model in models:
        model.fc2.bias.data += offset
    actual = create_estimator(name, models).fit(X, Y).predict_proba(X_TEST)
    assert_close(actual, expected, tolerance)


@for_each_estimator
def test_saving_pickling_and_copying_preserve_the_outputs(name, tmp_path):
    estimator, x = get_fitted_estimator(name), np.random.default_rng(0).random((40, 1, 8, 8))
    expected = collect_outputs(estimator, x)
    uq.save(estimator, tmp_path / "model.uq")
    loaded = uq.load(tmp_path / "model.uq", backbone=[create_network(1), create_network(0)])
    for restored in (loaded, pickle.loads(pickle.dumps(estimator)), copy.deepcopy(estimator)):
        uq.clear_cache()
        assert type(restored) is type(estimator)
        assert_close(collect_outputs(restored, x), expected, 1e-6)


def get_random_states():
    return pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))


@for_each_estimator
def test_model_arrays_and_global_random_state_are_unmodified(name, tmp_path):
    models, x, y = [create_network(0).train(), create_network(1)], torch.tensor(X), Y.copy()
    models[0].register_forward_pre_hook(lambda _, args: args[0].mul_(1.01))  # Modifies its input.
    state_dicts = [copy.deepcopy(model.state_dict()) for model in models]
    loader = DataLoader(TensorDataset(x, torch.tensor(y)), 32, shuffle=True)
    random_states = get_random_states()
    for arguments in ((loader,), (x, y), (x.numpy(), y)):
        uq.clear_cache()
        estimator = create_estimator(name, models).fit(*arguments)
        collect_outputs(estimator, arguments[0])
    uq.save(estimator, tmp_path / "model.uq")
    uq.load(tmp_path / "model.uq", models)
    assert get_random_states() == random_states
    assert (x.numpy() == X).all() and (y == Y).all()
    assert all(module.training for module in models[0].modules())
    for model, state_dict in zip(models, state_dicts):
        torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
        assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())


@for_each_estimator
def test_concurrent_predictions_equal_sequential_ones(name):
    estimator, batches = get_fitted_estimator(name), np.array_split(X_TEST, 16)
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda batch: collect_outputs(estimator, batch), batches))
    uq.clear_cache()
    assert_close(np.concatenate(actual), collect_outputs(estimator, X_TEST))


@for_each_estimator
@pytest.mark.parametrize(
    "enter_mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_outputs_are_independent_of_the_callers_torch_modes(name, enter_mode):
    estimator = create_estimator(name, preprocess=PREPROCESS)
    with enter_mode():
        actual = collect_outputs(estimator.fit(X, Y), X_TEST)
    uq.clear_cache()
    assert_close(actual, collect_outputs(get_fitted_estimator(name), X_TEST))


@for_each_estimator
def test_failed_fit_preserves_the_fitted_state(name):
    estimator = create_estimator(name).fit(X, Y)
    with pytest.raises(LabelError, match="800 samples, but y has 799"):
        estimator.fit(X, Y[:-1])
    expected = collect_outputs(get_fitted_estimator(name), X_TEST)
    assert_close(collect_outputs(estimator, X_TEST), expected)


@for_each_estimator
@given(
    seed=SEEDS,
    sample_count=st.integers(8, 40),
    feature_count=st.integers(1, 60),
    has_constant_features=st.booleans(),
)
def test_small_degenerate_feature_matrix_gives_finite_outputs(
    name, seed, sample_count, feature_count, has_constant_features
):
    x = np.random.default_rng(seed).normal(size=(sample_count, feature_count)).astype(np.float32)
    x[:, 1:] *= not has_constant_features
    estimator = create_estimator(name, [None, None])
    fit_without_warnings(estimator, x, np.arange(sample_count) % 3)
    assert np.isfinite(collect_outputs(estimator, x + 1)).all()
