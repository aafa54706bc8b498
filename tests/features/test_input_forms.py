"""Every form of X and y, through the estimators."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.model_selection import train_test_split
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import posthoc_uq as uq
from posthoc_uq._utils.exceptions import InvalidInputError, ModelError
from tests.support import (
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
    get_fitted_estimator,
)

for_each_estimator = pytest.mark.parametrize("name", ESTIMATORS)
TENSOR_DATASET = TensorDataset(torch.tensor(X), torch.tensor(Y))


class CountingDataset(Dataset):
    def __init__(self, create_item=lambda x, y: (x, y)):
        self.create_item, self.read_count = create_item, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read_count += 1
        return self.create_item(torch.tensor(X[index]), int(Y[index]))


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return zip(torch.tensor(X), Y)


def generate_batches_in_one_buffer():
    x, y = torch.empty(8, 1, 8, 8), torch.empty(8, dtype=torch.long)
    for inputs, targets in zip(torch.tensor(X).split(8), torch.tensor(Y).split(8)):
        yield x.copy_(inputs), y.copy_(targets)


COMMON_FORMS = {
    "dataset": CountingDataset,
    "loader_1": lambda: DataLoader(CountingDataset(), batch_size=1),
    "shuffled_loader_7": lambda: DataLoader(CountingDataset(), 7, shuffle=True, drop_last=True),
    "shuffled_loader_256": lambda: DataLoader(TENSOR_DATASET, 256, shuffle=True, drop_last=True),
    "reused_buffer": generate_batches_in_one_buffer,
}
OTHER_FORMS = {
    "extra_fields": lambda: DataLoader(CountingDataset(lambda x, y: (x, y, "name")), 50),
    "dicts": lambda: CountingDataset(lambda x, y: {"pixel_values": x, "labels": y, "id": 3}),
    "iterable_dataset": StreamingDataset,
    "iterable_loader": lambda: DataLoader(StreamingDataset(), 7, drop_last=True),
    "list_of_samples": lambda: list(zip(X, Y)),
    "list_of_batches": lambda: [(X[:100], Y[:100, None]), (X[100:], Y[100:, None])],
    "pillow_images": lambda: [(Image.fromarray(image), label) for image, label in zip(PIXELS, Y)],
    "loader_workers": lambda: DataLoader(
        Subset(TENSOR_DATASET, range(len(X))), 64, True, num_workers=2, persistent_workers=True
    ),
}


def get_failing_calls(name):
    """Return a prediction and a fit, as functions of X."""
    return get_fitted_estimator(name).predict, lambda x: create_estimator(name).fit(x, Y)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in ESTIMATORS for form in COMMON_FORMS]
    + [("sdc", form) for form in OTHER_FORMS],
)
def test_input_form_fits_and_predicts_like_an_array(name, form):
    create_input = (COMMON_FORMS | OTHER_FORMS)[form]
    estimator = create_estimator(name, preprocess=PREPROCESS).fit(create_input())
    expected = collect_outputs(get_fitted_estimator(name), X)
    assert_close(collect_outputs(estimator, create_input()), expected)


@for_each_estimator
def test_each_call_reads_the_dataset_once(name):
    dataset = CountingDataset(lambda x, y: (x + 0.02 * torch.randn_like(x), y))  # Augmentation.
    estimator = create_estimator(name).fit(DataLoader(dataset, 32, shuffle=True))
    assert dataset.read_count == len(X)
    if name == "detector":
        assert len(estimator.fit_predict(dataset)) == len(X)
    else:
        assert estimator.score(dataset) > 0.85
    assert dataset.read_count == 2 * len(X)


def test_explicit_y_follows_dataset_order_under_shuffling():
    loader = DataLoader(CountingDataset(lambda x, y: x), 16, shuffle=True)
    actual = uq.SoftmaxClassifier(create_network()).fit(loader, Y).score(loader, Y)
    assert actual == get_fitted_estimator("softmax").score(X, Y)


@for_each_estimator
@pytest.mark.parametrize(
    "sampler", [SubsetRandomSampler(range(600)), WeightedRandomSampler([1] * 800, 800)]
)
def test_custom_sampler_is_accepted_by_fit_and_rejected_by_predict(name, sampler):
    loader = DataLoader(TENSOR_DATASET, 32, sampler=sampler)
    estimator = create_estimator(name).fit(loader)
    with pytest.raises(InvalidInputError, match=type(sampler).__name__):
        estimator.predict(loader)


def test_loader_subclass_keeps_its_transformation():
    class InvertingLoader(DataLoader):
        def __iter__(self):
            return ((1 - x, y) for x, y in super().__iter__())

    estimator, loader = (
        get_fitted_estimator("sdc"),
        InvertingLoader(TENSOR_DATASET, 9, shuffle=True),
    )
    assert_close(collect_outputs(estimator, loader), collect_outputs(estimator, 1 - X))


@for_each_estimator
def test_shuffling_loader_of_another_library_is_rejected_by_predict(name):
    class ShufflingLoader:  # The attributes of fastai's loader.
        def __init__(self):
            self.dataset, self.shuffle, self.drop_last = TENSOR_DATASET, True, True

        def __iter__(self):
            return iter(DataLoader(self.dataset, 64, shuffle=True, drop_last=True))

    with pytest.raises(InvalidInputError, match="shuffle"):
        get_fitted_estimator(name).predict(ShufflingLoader())


@for_each_estimator
def test_one_sample_is_accepted_and_none_raises(name):
    estimator = get_fitted_estimator(name)
    assert collect_outputs(estimator, X[:1]).shape == collect_outputs(estimator, X)[:1].shape
    for empty in (X[:0], [], iter(()), TensorDataset(torch.zeros(0, 1, 8, 8))):
        for call in (estimator.predict, create_estimator(name).fit):
            with pytest.raises(InvalidInputError, match="no samples"):
                call(empty)


@for_each_estimator
@pytest.mark.parametrize(("index", "value"), [(0, np.nan), (613, np.inf), (5, 1e300)])
def test_non_finite_input_raises_with_its_index(name, index, value):
    x = X.astype(np.float64)
    x[index, 0, 2, 2] = value
    for call in get_failing_calls(name):
        with pytest.raises(InvalidInputError, match=rf"NaN or infinity in sample {index}\b"):
            call(x)


@for_each_estimator
def test_wrong_layout_and_unpreprocessed_images_raise(name):
    for call in get_failing_calls(name):
        with pytest.raises((InvalidInputError, ModelError), match=r"\(8, 8, 1\).*\(1, 8, 8\)"):
            call(X.transpose(0, 2, 3, 1))
    with pytest.raises(InvalidInputError, match="preprocess"):
        create_estimator(name).fit(PIXELS, Y)
    with pytest.raises(InvalidInputError, match="uint8"):
        get_fitted_estimator(name).predict(PIXELS[:, None].astype(int))


@for_each_estimator
@pytest.mark.parametrize(
    "convert", [lambda y: y[:, None], torch.tensor, pd.Series, pd.Categorical, list]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_label_container_does_not_affect_the_fit(name, convert):
    actual = collect_outputs(create_estimator(name).fit(X, convert(Y)), X_TEST)
    assert_close(actual, collect_outputs(get_fitted_estimator(name), X_TEST))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, np.where(Y == 3, np.nan, Y)), "no label"),
        ((X, Y + 0.5), "Unknown label type"),
        (([(X, np.eye(10)[Y])],), "one-hot"),
        (([{"a": X, "b": X}],), "keys"),
        (([{"input_ids": Y[None], "attention_mask": Y[None] > 0}],), "attention_mask"),
        ((iter([X]), Y[:5]), "at least 800 samples, but y has 5"),
    ],
)
def test_invalid_labels_and_items_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_estimator("softmax").fit(*arguments)


def test_dataframe_index_is_kept_and_column_order_is_checked():
    frame = pd.DataFrame(X.reshape(-1, 64), index=np.arange(800) + 7).add_prefix("pixel")
    classifier = uq.SoftmaxClassifier().fit(frame, Y)
    assert classifier.assess(frame).index.equals(frame.index)
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(frame.iloc[:, ::-1])


def test_split_of_as_xy_keeps_the_subset_and_the_collate_function():
    def collate_inverted(items):
        x, y = default_collate(items)
        return 1 - x, y

    dataset, sampler = CountingDataset(), SubsetRandomSampler(range(100, 200))
    x, y = uq.as_xy(DataLoader(dataset, 16, sampler=sampler, collate_fn=collate_inverted))
    np.testing.assert_array_equal(y, Y[100:200])
    x_train, _, indices, _ = train_test_split(x, np.arange(100, 200), random_state=0)
    assert dataset.read_count == 100
    estimator = get_fitted_estimator("softmax")
    assert_close(collect_outputs(estimator, x_train), collect_outputs(estimator, 1 - X[indices]))
