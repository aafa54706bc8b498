"""A test martingale for the exchangeability of a reference and a stream of scalars.

Order statistics of the reference, with random tie breaking, delimit some bins. Under
exchangeability, the bins of the stream follow a Pólya urn exactly: the probability of a bin is
proportional to the number of gaps between reference values in it, plus the number of earlier stream
values in it. The martingale is a likelihood ratio against that urn, averaged over alternatives and
over the index at which the alternative starts. docs/guide/monitoring.rst has the argument.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, ndtri

_CHUNK_SIZE = 256  # It bounds the memory, and the powers of the decay rates.
# The constants below are part of the file format: a saved stream continues with them.
# Alternatives that shift the normal scores of the bins, in standard deviations.
_SHIFTS = np.array([-2, -1, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 1, 2])
# Alternatives that mix the urn with the bin frequencies of about this many recent values.
_TIME_CONSTANTS = np.array([30.0, 300.0, 3000.0])
_RECENT_WEIGHT = 0.7
_ONSET_SCALE = 1000.0


def _compute_log_survival(counts: np.ndarray) -> np.ndarray:
    """Return the log prior probability that no change starts within `counts` values."""
    return -0.5 * np.log1p(counts / _ONSET_SCALE)


@dataclass(frozen=True, eq=False)
class Martingale:
    """The state for one scalar. Its size does not depend on the length of the stream."""

    edges: np.ndarray  # (B - 1, 2): a value, and the key that breaks its ties.
    bin_counts: np.ndarray  # (B,): the urn.
    recent_counts: np.ndarray  # (time constants, B): exponentially weighted.
    log_ratios: np.ndarray  # For each alternative, summed over the onsets so far.
    count: int
    max_log_value: float

    @classmethod
    def from_reference(cls, values: np.ndarray, keys: np.ndarray, bin_count: int) -> Martingale:
        """Return the initial state; `keys` are independent and uniform."""
        gap_count = len(values) + 1
        ranks = np.linspace(0, gap_count, min(bin_count, gap_count) + 1).round().astype(int)
        edges = np.column_stack([values, keys])[np.lexsort([keys, values])[ranks[1:-1] - 1]]
        bin_counts = np.diff(ranks)
        recent_counts = np.outer(_TIME_CONSTANTS, bin_counts / gap_count)
        log_ratios = np.full(len(_SHIFTS) + len(_TIME_CONSTANTS), -np.inf)
        return cls(edges, bin_counts, recent_counts, log_ratios, 0, 0.0)

    def advance(self, values: np.ndarray, keys: np.ndarray) -> Martingale:
        """Return the state after `values`, whose `keys` are independent and uniform."""
        result, (edge_values, edge_keys) = self, self.edges.T
        for start in range(0, len(values), _CHUNK_SIZE):
            x, key = (array[start : start + _CHUNK_SIZE, None] for array in (values, keys))
            is_above = (x > edge_values) | ((x == edge_values) & (key > edge_keys))
            result = result._advance_bins(is_above.sum(1))
        return result

    def compute_log_value(self) -> float:
        """Return the logarithm of the martingale's current value."""
        return float(_mix_alternatives(self.log_ratios, np.array(self.count)))

    def _advance_bins(self, bins: np.ndarray) -> Martingale:
        count, bin_count = len(bins), len(self.bin_counts)
        steps, indices = np.arange(count + 1), np.arange(count)
        indicators = np.zeros((count + 1, bin_count))  # Row t + 1 is value t, so sums exclude it.
        indicators[indices + 1, bins] = 1
        bin_counts = self.bin_counts + indicators.cumsum(0)
        decays = np.exp(-steps[:, None] / _TIME_CONSTANTS)[..., None]
        recent_counts = decays * (self.recent_counts + (indicators[:, None] / decays).cumsum(0))

        null_proba = bin_counts[:-1] / bin_counts[:-1].sum(1, keepdims=True)
        tilts = np.exp(np.outer(ndtri((np.arange(bin_count) + 0.5) / bin_count), _SHIFTS))
        recent_proba = recent_counts[indices, :, bins] / recent_counts[:-1].sum(2)
        recent_factors = 1 + _RECENT_WEIGHT * (recent_proba / null_proba[indices, bins, None] - 1)
        # Each factor has the expectation 1 under `null_proba`.
        log_factors = np.log(np.hstack([tilts[bins] / (null_proba @ tilts), recent_factors]))

        # ratio[t] = (ratio[t - 1] + onset_proba[t]) * factor[t], solved by cumulative sums.
        log_onset_proba = np.log(-np.diff(np.exp(_compute_log_survival(self.count + steps))))
        log_products = log_factors.cumsum(0)
        log_terms = log_onset_proba[:, None] - (log_products - log_factors)
        log_sums = np.logaddexp.accumulate(np.vstack([self.log_ratios, log_terms]))
        log_ratios = log_products + log_sums[1:]
        log_values = _mix_alternatives(log_ratios, self.count + steps[1:])
        return dataclasses.replace(
            self,
            bin_counts=bin_counts[-1].astype(int),
            recent_counts=recent_counts[-1].copy(),
            log_ratios=log_ratios[-1].copy(),
            count=self.count + count,
            max_log_value=max(self.max_log_value, float(log_values.max())),
        )


def _mix_alternatives(log_ratios: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Average over the alternatives; an onset in the future has the likelihood ratio 1."""
    log_mean = logsumexp(log_ratios, axis=-1) - np.log(log_ratios.shape[-1])
    return np.logaddexp(log_mean, _compute_log_survival(counts))
