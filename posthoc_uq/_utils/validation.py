"""Parameter validation. Each error names the parameter, the expected and the actual value."""

import copy
import math
from collections.abc import Collection
from fractions import Fraction
from numbers import Integral, Real

import numpy as np

from posthoc_uq._utils.exceptions import InvalidParameterError
from posthoc_uq._utils.types import RandomState


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise unless `value` is one of `choices`."""
    if isinstance(value, np.bool_):
        value = bool(value)
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        _raise_invalid(name, value, f"one of {', '.join(map(repr, choices))}")


def check_integer(
    name: str, value: object, low: int, high: float = math.inf, *, allow: object = ...
) -> None:
    """Raise unless `value` is an integer in [`low`, `high`], or equals `allow`."""
    is_valid = isinstance(value, Integral) and low <= int(value) <= high
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    _check_number(is_valid, name, value, f"an integer {bounds}", allow)


def check_open_interval(
    name: str, value: object, low: float, high: float, *, allow: object = ...
) -> None:
    """Raise unless `value` is a number in (`low`, `high`), or equals `allow`."""
    is_valid = isinstance(value, Real) and low < float(value) < high
    bounds = f"above {low}" if high == math.inf else f"above {low} and below {high}"
    _check_number(is_valid, name, value, f"a number {bounds}", allow)


def _check_number(is_valid: bool, name: str, value: object, expected: str, allow: object) -> None:
    is_allowed = (value is None or np.isscalar(value)) and value == allow
    if isinstance(value, bool) or not (is_valid or is_allowed):
        _raise_invalid(name, value, expected if allow is ... else f"{expected}, or {allow!r}")


def _raise_invalid(name: str, value: object, expected: str) -> None:
    raise InvalidParameterError(f"{name} must be {expected}; got {value!r}.", parameters=[name])


def create_rng(random_state: RandomState) -> np.random.Generator:
    """Return a private generator; neither the global state nor `random_state` is advanced."""
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return np.random.default_rng(list(copy.deepcopy(random_state).bytes(16)))
    check_integer("random_state", random_state, 0, allow=None)
    return np.random.default_rng(random_state)


def to_fraction(value: float) -> Fraction:
    """Return the decimal that `value` was written as, for exact ranks: 0.55 * 100 exceeds 55."""
    return Fraction(str(value)).limit_denominator(10**12)
