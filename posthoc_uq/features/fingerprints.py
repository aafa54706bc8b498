"""Recognize the samples that an estimator was trained on, without storing them."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from posthoc_uq._utils.devices import supports_float64, to_numpy
from posthoc_uq.features.feature_batch import MIN_IDENTIFYING_FEATURES, FeatureBatch
from posthoc_uq.features.feature_spec import FeatureSpec

_SKETCH_SIZE = 8
_TOLERANCE = 5e-3  # Of the spread of the sketches; it covers rounding on another device.


@dataclass(frozen=True, eq=False)
class SampleFingerprints:
    """A content hash of each sample and, where features identify samples, a random projection.

    The projection recognizes a sample in another form, such as a tensor instead of a file.
    """

    content_hashes: Tensor  # (N,) int64, on the host.
    sketches: Tensor | None  # (N, 8) float32, on the host.

    @classmethod
    def from_samples(cls, samples: FeatureBatch, spec: FeatureSpec | None) -> SampleFingerprints:
        """Return the fingerprints of `samples`, with sketches of the features of `spec`."""
        # A classifier's outputs can coincide for distinct samples, so its inputs identify them.
        hashes = samples.content_hashes if samples.source_hashes is None else samples.source_hashes
        return cls(torch.tensor(hashes), _compute_sketches(samples, spec))

    def merge(self, other: SampleFingerprints | None) -> SampleFingerprints:
        """Return the union with `other`."""
        if other is None:
            return self
        sketches = [part.sketches.cpu() for part in (self, other) if part.sketches is not None]
        content_hashes = torch.cat([self.content_hashes.cpu(), other.content_hashes.cpu()])
        return SampleFingerprints(content_hashes, torch.cat(sketches) if sketches else None)

    def find_matches(self, samples: FeatureBatch, spec: FeatureSpec) -> np.ndarray:
        """Return whether each of `samples` has one of these fingerprints."""
        is_match = np.isin(samples.content_hashes, to_numpy(self.content_hashes))
        if samples.source_hashes is not None:
            is_match |= np.isin(samples.source_hashes, to_numpy(self.content_hashes))
        if self.sketches is not None and (queries := _compute_sketches(samples, spec)) is not None:
            sketches = to_numpy(self.sketches)
            radius = _TOLERANCE * float(np.sqrt(sketches.var(axis=0).sum()))
            is_match |= KDTree(sketches).query(queries, distance_upper_bound=radius)[0] < radius
        return is_match


def _compute_sketches(samples: FeatureBatch, spec: FeatureSpec | None) -> Tensor | None:
    if (
        spec is None
        or samples.identifying_spec is None
        or spec.feature_count < MIN_IDENTIFYING_FEATURES
    ):
        return None
    # The projection is part of the file format; RandomState's stream never changes.
    projection = np.random.RandomState(0).standard_normal((spec.feature_count, _SKETCH_SIZE))
    features = samples.features[spec]
    dtype = torch.float64 if supports_float64(features.device) else torch.float32
    chunks = (x.to(dtype) for x in features.split(1024))
    return torch.cat([(x @ torch.from_numpy(projection).to(x)).float().cpu() for x in chunks])
