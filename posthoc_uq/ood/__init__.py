"""Out-of-distribution (OOD) detection: the scores, their fusion, and the detector."""

from posthoc_uq.ood.detector import OODDetector
from posthoc_uq.ood.scores.core import CORE
from posthoc_uq.ood.scores.early_layers import EarlyLayers
from posthoc_uq.ood.scores.energy import Energy
from posthoc_uq.ood.scores.fdbd import FDBD
from posthoc_uq.ood.scores.gen import GEN
from posthoc_uq.ood.scores.knn import KNN
from posthoc_uq.ood.scores.layer_cosine import LayerCosine
from posthoc_uq.ood.scores.logit_cosine import LogitCosine
from posthoc_uq.ood.scores.mahalanobis import Mahalanobis
from posthoc_uq.ood.scores.max_logit import MaxLogit
from posthoc_uq.ood.scores.msp import MSP
from posthoc_uq.ood.scores.react import ReAct
from posthoc_uq.ood.scores.relative_mahalanobis import RelativeMahalanobis
from posthoc_uq.ood.scores.scale import Scale
from posthoc_uq.ood.scores.vim import ViM

__all__ = [
    "CORE",
    "FDBD",
    "GEN",
    "KNN",
    "MSP",
    "EarlyLayers",
    "Energy",
    "LayerCosine",
    "LogitCosine",
    "Mahalanobis",
    "MaxLogit",
    "OODDetector",
    "ReAct",
    "RelativeMahalanobis",
    "Scale",
    "ViM",
]
