"""Convert labels and group ids, in any container, to validated 1-D arrays."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from posthoc_uq._utils.devices import to_numpy
from posthoc_uq._utils.exceptions import InvalidInputError, LabelError


def convert_labels(y: object) -> np.ndarray:
    """Return `y` as an array, without validation. NaN among strings does not become "nan"."""
    labels = to_numpy(y)
    if labels.dtype.kind == "T":
        return labels.astype(object)
    if labels.dtype.kind == "U" and isinstance(y, list | tuple):
        return np.array(y, dtype=object)
    return labels


def create_unlabeled_error(name: str, count: int, first_index: int) -> LabelError:
    """Return the error for `count` samples whose label is missing."""
    return LabelError(
        f"{name} contains NaN or None: {count} sample(s) are unlabeled, and the first that has no "
        f"label is sample {first_index}. Label or remove them.",
        parameters=[name],
    )


def to_label_array(y: object, name: str = "y") -> np.ndarray:
    """Return a copy of `y` with shape (N,), or raise if it does not hold class labels."""
    try:
        labels = convert_labels(y)
        if labels.ndim != 1:
            labels = column_or_1d(labels)
        if labels.dtype.kind in "fO" and (is_missing := pd.isna(labels)).any():
            raise create_unlabeled_error(name, int(is_missing.sum()), int(is_missing.argmax()))
        if labels.dtype == object:
            if len({isinstance(label, str) for label in labels}) > 1:
                raise LabelError(f"{name} mixes strings and numbers.", parameters=[name])
            labels = np.array(labels.tolist())
        if labels.dtype.kind not in "iubU":
            check_classification_targets(labels)
    except LabelError:
        raise
    except ValueError as error:
        raise LabelError(str(error), parameters=[name]) from error
    return labels.copy()


def to_group_array(groups: object, name: str = "groups") -> np.ndarray:
    """Return a copy of `groups` with shape (N,). Ids that NumPy would coerce stay objects."""
    if isinstance(groups, list | tuple) and any(isinstance(value, tuple) for value in groups):
        ids = np.fromiter(groups, dtype=object)
    else:
        ids = convert_labels(groups)
    if ids.ndim != 1 and ids.shape[1:] != (1,):
        raise InvalidInputError(
            f"{name} must hold one id per sample; got the shape {ids.shape}.", parameters=[name]
        )
    ids = ids.flatten()
    try:
        is_missing = pd.factorize(ids)[0] < 0 if ids.dtype == object else pd.isna(ids)
    except TypeError as error:
        message = f"{name} must hold hashable ids: {error}."
        raise InvalidInputError(message, parameters=[name]) from error
    if is_missing.any():
        raise InvalidInputError(
            f"{name} contains NaN or None: {is_missing.sum()} sample(s) have no id, starting with "
            f"sample {is_missing.argmax()}. Give each independent sample an id of its own.",
            parameters=[name],
        )
    return ids


def make_names_unique(names: list[str]) -> np.ndarray:
    """Append its index to each repeated name; ImageNet has two classes named "crane"."""
    first_indices = {name: index for index, name in reversed(list(enumerate(names)))}
    return np.array([n if first_indices[n] == i else f"{n} ({i})" for i, n in enumerate(names)])


def parse_integer(text: str, *, allow_padding: bool = False) -> int | None:
    """Return the integer that "7" or "7.0" denotes, or None. "007" needs `allow_padding`."""
    match = re.fullmatch(r"(-?([0-9]{1,18}))(\.0+)?", text)
    if match is None or (not allow_padding and match[2] != str(int(match[2]))):
        return None
    return int(match[1])


def are_wordnet_ids(names: Iterable[object]) -> bool:
    """Return whether every name is an id such as "n01443537"."""
    return all(isinstance(name, str) and re.fullmatch(r"n\d{8}", name) for name in names)
