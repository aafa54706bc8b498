"""Cloning and refitting, for every estimator of this package."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Self

from sklearn.base import BaseEstimator, clone
from torch import nn

from posthoc_uq._utils.execution import reset_autograd_and_autocast


class SharedModelMixin(BaseEstimator):
    """Makes ``clone`` share the user's models and functions instead of copying them."""

    def __sklearn_clone__(self) -> Self:
        parameters = self.get_params(deep=False)
        shared = {name: value for name, value in parameters.items() if _is_shared(value)}
        template = copy.copy(self)
        for name in shared:
            setattr(template, name, None)
        result = BaseEstimator.__sklearn_clone__(template)
        vars(result).update({name: _clone_parameter(value) for name, value in shared.items()})
        return result


def _is_shared(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_shared, value))
    return callable(value) or isinstance(value, nn.Module)


def _clone_parameter(value: object) -> object:
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return type(value)(map(_clone_parameter, value))
    return value if _is_shared(value) else clone(value, safe=False)


@contextlib.contextmanager
def fit_atomically(estimator: BaseEstimator) -> Iterator[None]:
    """Delete the fitted attributes of `estimator`, and restore them if an exception is raised."""
    previous_state = dict(vars(estimator))
    for name in [name for name in previous_state if name.endswith("_")]:
        delattr(estimator, name)
    try:
        with reset_autograd_and_autocast():
            yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(previous_state)
        raise
