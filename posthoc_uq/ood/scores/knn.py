"""Deep nearest neighbors (Sun et al., 2022): the distance to the k-th nearest reference sample.

All features are scaled to unit norm.
"""

import torch
from torch import Tensor, nn

from posthoc_uq._utils.linalg import apply_linear
from posthoc_uq._utils.validation import check_integer
from posthoc_uq.ood.scores.base import BaseOODScore, ScoreInputs
from posthoc_uq.ood.scores.gaussian import normalize_rows


class KNNScorer(nn.Module):
    """An exact search, which keeps a running top `k` over chunks of the `reference` features."""

    def __init__(self, reference: Tensor, k: int) -> None:
        super().__init__()
        self.reference, self.k = nn.Buffer(reference), k

    def forward(self, inputs: ScoreInputs) -> Tensor:
        """Return the score of each sample."""
        x, size = normalize_rows(inputs.features), max(self.k, 2048)
        similarities, indices = apply_linear(x, self.reference[:size]).topk(self.k)
        for start in range(size, len(self.reference), size):
            chunk = self.reference[start : start + size]
            best = apply_linear(x, chunk).topk(min(self.k, len(chunk)), sorted=False)
            similarities, order = torch.cat([similarities, best.values], dim=1).topk(self.k)
            indices = torch.cat([indices, best.indices + start], dim=1).gather(1, order)
        return (x - self.reference[indices[:, -1]]).norm(dim=1)  # √(2 - 2 cos) cancels near 0.


class KNN(BaseOODScore):
    """The distance to the k-th nearest in-distribution sample: ``method="knn"``.

    The fitted detector stores the features of the reference samples.

    Parameters
    ----------
    k : int or "auto", default="auto"
        "auto" is one for every 100 reference samples per class, from 1 to 50.
    max_references : int, default=None
        The size of the random subset of the samples that is searched; by default, all of them.
    """

    def __init__(self, k: int | str = "auto", *, max_references: int | None = None) -> None:
        self.k = k
        self.max_references = max_references

    def fit_scorer(self, inputs: ScoreInputs, targets: Tensor) -> nn.Module:
        check_integer("max_references", self.max_references, 1, allow=None)
        features = inputs.features
        if self.max_references is not None and self.max_references < len(features):
            order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
            features = features[order[: self.max_references].to(features.device)]
        check_integer("k", self.k, 1, len(features), allow="auto")
        automatic_k = min(max(len(features) // (100 * len(targets.unique())), 1), 50)
        return KNNScorer(normalize_rows(features), automatic_k if self.k == "auto" else int(self.k))
