"""The uncertainty methods, one per module."""

from posthoc_uq.methods.dropconnect import DropConnectLinear
from posthoc_uq.methods.ensemble import EnsembleClassifier
from posthoc_uq.methods.laplace import LaplaceClassifier
from posthoc_uq.methods.mc_dropout import MCDropoutClassifier
from posthoc_uq.methods.mca import MCAClassifier
from posthoc_uq.methods.mmcd import MMCDClassifier
from posthoc_uq.methods.sdc import SDCClassifier
from posthoc_uq.methods.softmax import SoftmaxClassifier

__all__ = [
    "DropConnectLinear",
    "EnsembleClassifier",
    "LaplaceClassifier",
    "MCAClassifier",
    "MCDropoutClassifier",
    "MMCDClassifier",
    "SDCClassifier",
    "SoftmaxClassifier",
]
