"""The maximum logit (Hendrycks et al., 2022): -max_k z_k."""

from torch import Tensor, nn

from posthoc_uq.ood.scores.base import BaseOODScore, ScoreInputs


class MaxLogitScorer(nn.Module):
    """Minus the largest logit."""

    def forward(self, inputs: ScoreInputs) -> Tensor:
        """Return the score of each sample."""
        return -inputs.logits.amax(1)


class MaxLogit(BaseOODScore):
    """Minus the largest logit: ``method="max_logit"``."""

    requires, learns_from_samples = "logits", False

    def fit_scorer(self, inputs: ScoreInputs, targets: Tensor) -> nn.Module:
        return MaxLogitScorer()
