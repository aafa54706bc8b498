"""Minus the cosine similarity between a sample and the nearest class mean, over all depths.

The features and the layer statistics are concatenated, standardized, and whitened by their
covariance within classes. An in-distribution sample then aligns with its class at every depth; an
OOD sample that aligns with a class in the last layer rarely does so in the others.
"""

import torch
from torch import Tensor, nn

from posthoc_uq._utils.linalg import apply_linear
from posthoc_uq.ood.scores.base import BaseOODScore, ScoreInputs
from posthoc_uq.ood.scores.gaussian import TiedGaussians, compute_standardization, normalize_rows


def _concatenate_inputs(inputs: ScoreInputs) -> Tensor:
    if inputs.layer_statistics is None:
        return inputs.features
    return torch.cat([inputs.features, inputs.layer_statistics], dim=1)


class LayerCosineScorer(nn.Module):
    """Minus the whitened cosine similarity to the nearest class mean."""

    def __init__(self, gaussians: TiedGaussians, mean: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.gaussians, self.mean, self.scale = gaussians, nn.Buffer(mean), nn.Buffer(scale)
        self.directions = nn.Buffer(normalize_rows(gaussians.means))

    def forward(self, inputs: ScoreInputs) -> Tensor:
        """Return the score of each sample."""
        z = self.gaussians.whitening((_concatenate_inputs(inputs) - self.mean) / self.scale)
        return -apply_linear(z, self.directions).amax(1) / z.norm(dim=1).clamp_min(1e-30)


class LayerCosine(BaseOODScore):
    """Minus the cosine similarity to the nearest class, at all depths: ``method="layer_cosine"``.

    It needs several in-distribution samples of each class.
    """

    requires, uses_layer_statistics = "classes", True

    def fit_scorer(self, inputs: ScoreInputs, targets: Tensor) -> nn.Module:
        x = _concatenate_inputs(inputs)
        mean, scale = compute_standardization(x)
        return LayerCosineScorer(TiedGaussians.fit((x - mean) / scale, targets, 0.2), mean, scale)
