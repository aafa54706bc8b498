"""The state of a stream. It does not depend on how the stream is divided into batches."""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from posthoc_uq._utils.exceptions import InvalidInputError
from posthoc_uq._utils.hashing import hash_text
from posthoc_uq.monitoring.martingale import Martingale
from posthoc_uq.monitoring.outputs import SampleOutputs
from posthoc_uq.monitoring.reference import Reference
from posthoc_uq.monitoring.repeats import DUPLICATE_HORIZON, find_repeats
from posthoc_uq.monitoring.result import DriftResult
from posthoc_uq.monitoring.statistics import combine_p_values, create_result

_BIN_COUNT, _MAX_CLASS_BIN_COUNT = 32, 256


@dataclass(frozen=True, eq=False)
class OpenGroup:
    """The last group, which the next batch may continue. The martingales have not read it."""

    id_hash: str
    keys: np.ndarray  # Those of its representative so far, which is the window's last sample.


@dataclass(frozen=True, eq=False)
class Stream:
    """A martingale for the predicted class and one for each score, and the recent samples."""

    martingales: list[Martingale]
    window: SampleOutputs | None  # One sample of each recent group.
    open_group: OpenGroup | None
    recent_hashes: np.ndarray
    sample_count: int
    recent_groups: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # Id hashes.

    @classmethod
    def from_reference(cls, reference: Reference) -> Stream:
        """Return an empty stream."""
        keys = np.random.default_rng([reference.seed, 1]).random(len(reference.predicted))
        class_bin_count = min(max(len(reference.prior), _BIN_COUNT), _MAX_CLASS_BIN_COUNT)
        martingales = [
            Martingale.from_reference(reference.predicted, keys, class_bin_count),
            *(Martingale.from_reference(scores, keys, _BIN_COUNT) for scores in reference.scores.T),
        ]
        return cls(martingales, None, None, np.empty(0, np.int64), 0)

    def advance(
        self,
        reference: Reference,
        outputs: SampleOutputs,
        groups: np.ndarray | None,
        window_size: int,
    ) -> Stream:
        """Return the stream after `outputs`, with one uniformly drawn sample of each group."""
        # Two keys per sample: the smallest first one represents a group, the second breaks ties.
        generator = np.random.PCG64([reference.seed, 2]).advance(2 * self.sample_count)
        keys = np.random.Generator(generator).random((len(outputs), 2))
        sample_count = self.sample_count + len(outputs)
        codes, id_hashes = _encode_groups(groups, len(outputs))
        group_hashes = np.array([int(text[:15], 16) for text in id_hashes], np.int64)
        is_continued = bool(np.isin(group_hashes[:1], self.recent_groups[-1:]).any())
        is_return = np.isin(group_hashes, self.recent_groups)
        is_return[:is_continued] = False
        if groups is not None and is_return.any():
            raise _create_order_error(groups, int(np.argmax(codes == is_return.argmax())))
        hashes = np.concatenate([self.recent_hashes, outputs.hashes])
        is_new = ~find_repeats(hashes)[-len(outputs) :] | (not reference.merges_duplicates)
        parts = [] if self.window is None else [self.window]
        if self.open_group is not None:
            window = parts.pop()
            parts.append(window.select(slice(-1)))
            outputs = SampleOutputs.concatenate([window.select(slice(-1, None)), outputs])
            keys, is_new = np.vstack([self.open_group.keys, keys]), np.r_[True, is_new]
            codes = np.r_[0 if id_hashes[:1] == [self.open_group.id_hash] else -1, codes]
        order = np.lexsort([keys[:, 0], codes])
        order = order[is_new[order]]
        indices = order[np.unique(codes[order], return_index=True)[1]]
        parts.append(outputs.select(indices))
        open_group = None
        if id_hashes and len(indices) and codes[indices[-1]] == codes[-1]:
            open_group, indices = OpenGroup(id_hashes[-1], keys[indices[-1]].copy()), indices[:-1]
        martingales = [
            martingale.advance(values[indices], keys[indices, 1])
            for martingale, values in zip(self.martingales, (outputs.predicted, *outputs.scores.T))
        ]
        window = SampleOutputs.concatenate(parts).select(slice(-window_size, None))
        recent_hashes = hashes[-DUPLICATE_HORIZON:].copy()
        recent_groups = np.r_[self.recent_groups, group_hashes[is_continued:]][-DUPLICATE_HORIZON:]
        return Stream(
            martingales, window, open_group, recent_hashes, sample_count, recent_groups.copy()
        )

    def compute_p_values(self) -> list[float]:
        """Return the p-value of each martingale, by Ville's inequality."""
        return [math.exp(-martingale.max_log_value) for martingale in self.martingales]

    def compute_result(self, reference: Reference, false_alarm_rate: float) -> DriftResult:
        """Return the p-value of the whole stream, and the estimates for its window."""
        assert self.window is not None
        evidence = [martingale.max_log_value for martingale in self.martingales]
        return create_result(
            reference,
            self.window,
            p_value=combine_p_values(self.compute_p_values()),
            false_alarm_rate=false_alarm_rate,
            has_class_drift=evidence[0] == max(evidence),
            sample_count=self.sample_count,
            group_count=self.martingales[0].count + (self.open_group is not None),
        )


def _encode_groups(groups: np.ndarray | None, count: int) -> tuple[np.ndarray, list[str]]:
    """Return ascending group numbers, and the hash of each id."""
    if groups is None:
        return np.arange(count), []
    codes, ids = pd.factorize(groups)
    if (is_return := np.diff(codes) < 0).any():
        raise _create_order_error(groups, int(is_return.argmax()) + 1)
    return codes, [hash_text(str(value)) for value in ids]


def _create_order_error(groups: np.ndarray, index: int) -> InvalidInputError:
    return InvalidInputError(
        f"The samples of a group must be contiguous in a stream; got the group {groups[index]} "
        f"again at sample {index}. Give each group an id of its own, also across calls, and pass "
        "its samples together; or call evaluate.",
        parameters=["groups"],
    )
