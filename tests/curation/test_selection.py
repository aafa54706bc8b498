"""select_samples, and the greedy facility location behind it."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import posthoc_uq as uq
from posthoc_uq._utils.exceptions import (
    ConservativeResultWarning,
    InvalidInputError,
    InvalidParameterError,
)
from posthoc_uq.curation import coverage, select_samples
from tests.support import (
    PIXELS,
    X_TEST,
    SampleCounter,
    X,
    Y,
    create_network,
    get_fitted_estimator,
    write_image_directory,
)

FEATURES = X.reshape(len(X), -1)


@pytest.fixture(scope="module")
def estimator():
    return uq.SoftmaxClassifier().fit(FEATURES[:50], Y[:50])


@pytest.mark.parametrize("seed", range(4))
def test_greedy_order_matches_exhaustive_search_on_squared_distances(seed):
    rng = np.random.default_rng(seed)
    points = F.normalize(torch.from_numpy(rng.standard_normal((100, 6), np.float32)))
    weights, centers = rng.random(90) + 0.01, list(range(90, 90 + 3 * seed))
    actual = coverage.select_covering_points(points[:90], weights, points[centers], 10, rng)
    distances = cdist(points[:90], points, "sqeuclidean")
    for _ in range(10):
        centers.append(min(range(90), key=lambda i: weights @ distances[:, [*centers, i]].min(1)))
    assert actual.tolist() == centers[-10:]


@pytest.mark.parametrize("count", [4, 40, 400])
def test_pool_larger_than_one_cell_is_covered(count, monkeypatch):
    monkeypatch.setattr(coverage, "_CELL_SIZE", 64)
    rng, clusters = np.random.default_rng(0), np.arange(400) % 4
    points = F.normalize(torch.tensor(np.eye(4)[clusters] + 0.01 * rng.random((400, 4))).float())
    indices = coverage.select_covering_points(points, np.ones(400), points[:0], count, rng)
    assert len(set(indices)) == count and set(clusters[indices]) == {0, 1, 2, 3}


def test_selection_is_uncertain_diverse_and_new(estimator):
    indices = select_samples(estimator, FEATURES, 30)
    entropy = estimator.predict_uncertainty(FEATURES)
    assert len(set(indices)) == 30 and indices.min() >= 50
    assert entropy[indices].mean() > 1.2 * entropy.mean()
    selected, most_uncertain = (
        cdist(FEATURES, FEATURES[i]).min(1).mean() for i in (indices, entropy.argsort()[-30:])
    )
    assert selected < 0.95 * most_uncertain
    assert select_samples(estimator, FEATURES, 30).tolist() == indices.tolist()


@pytest.mark.parametrize(("copy_count", "noise_scale"), [(4, 0), (4, 0.001), (60, 0)])
def test_pool_with_few_distinct_samples_returns_each_once(estimator, copy_count, noise_scale):
    pool = np.tile(FEATURES[40:80], (copy_count, 1))  # The first 10 are training samples.
    pool[40:] += noise_scale * np.random.default_rng(0).standard_normal(pool[40:].shape)
    with pytest.warns(ConservativeResultWarning, match="n_samples is 35, but only 30 of"):
        indices = select_samples(estimator, pool, 35)
    assert sorted(indices % 40) == list(range(10, 40))


def test_one_video_gives_several_distant_frames(estimator):
    times = np.linspace(0, 19, 600)
    frames = np.column_stack([np.interp(times, range(20), x) for x in FEATURES[100:120].T])
    assert np.diff(np.sort(select_samples(estimator, frames, 10))).min() > 10


def test_constant_pool_returns_one_sample(estimator):
    with pytest.warns(ConservativeResultWarning):
        assert select_samples(estimator, np.ones((50, 64)), 2).tolist() == [0]


def test_shuffled_loader_and_generator_give_indices_of_array():
    estimator = get_fitted_estimator("softmax")
    dataset = TensorDataset(torch.tensor(X_TEST), torch.full((len(X_TEST),), -1))
    expected = select_samples(estimator, X_TEST, 10).tolist()
    assert select_samples(estimator, DataLoader(dataset, 64, shuffle=True), 10).tolist() == expected
    assert select_samples(estimator, iter(np.array_split(X_TEST, 3)), 10).tolist() == expected


def test_directory_and_partly_labeled_manifest_give_rows_of_assess(tmp_path):
    estimator = get_fitted_estimator("softmax")
    paths = write_image_directory(tmp_path, PIXELS[:60], Y[:60])
    expected = [str(paths[index]) for index in select_samples(estimator, PIXELS[:60], 5)]
    manifest = pd.DataFrame({"path": list(map(str, paths)), "label": [1, None] * 30})
    for pool in (tmp_path, manifest):
        assert estimator.assess(pool).index[select_samples(estimator, pool, 5)].tolist() == expected


@pytest.mark.parametrize(
    ("create_estimator", "records_samples"),
    [
        (lambda backbone: uq.SDCClassifier(backbone, epochs=1), True),
        (lambda backbone: make_pipeline(backbone, uq.SoftmaxClassifier()), True),
        (lambda backbone: make_pipeline(backbone, KNeighborsClassifier()), False),
    ],
)
def test_trunk_runs_once(create_estimator, records_samples):
    backbone = uq.Backbone(create_network(), cache=False)
    estimator, SampleCounter.count = create_estimator(backbone).fit(X[:100], Y[:100]), 0
    indices = select_samples(estimator, X[:200], 40)
    assert SampleCounter.count == 200 and len(set(indices)) == 40
    assert (indices.min() >= 100) == records_samples


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_external_classifier_selects_no_copy(convert):
    classifier = LogisticRegression().fit(FEATURES[:50], Y[:50])
    indices = select_samples(classifier, convert(np.tile(FEATURES[50:90], (2, 1))), 35)
    assert len(set(indices % 40)) == 35


def test_logits_and_negative_measure_are_supported():
    logits = np.array([[9.0, 0, 0], [0, 9, 0], [1, 1.1, 1], [0, 0, 9]])
    assert select_samples(uq.SoftmaxClassifier("logits").fit(logits), logits, 1).tolist() == [2]
    estimator, measure = get_fitted_estimator("sdc"), "differential_entropy"
    uncertainty = estimator.predict_uncertainty(X_TEST, measure)
    indices = select_samples(estimator, X_TEST, 30, measure=measure)
    assert np.median(uncertainty[indices]) > np.median(uncertainty)


def test_invalid_arguments_raise(estimator):
    with pytest.raises(InvalidParameterError, match="n_samples must be an integer"):
        select_samples(estimator, FEATURES, 0)
    with pytest.raises(InvalidParameterError, match="several draws"):
        select_samples(estimator, FEATURES, 5, measure="mutual_information")
    with pytest.raises(InvalidInputError, match="fitted on all 50 samples"):
        select_samples(estimator, FEATURES[:50], 5)
