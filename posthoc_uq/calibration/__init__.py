"""Probability calibration, conformal prediction and selective prediction."""

from posthoc_uq.calibration.conformal import ConformalClassifier
from posthoc_uq.calibration.scaling import CalibratedClassifier
from posthoc_uq.calibration.selective import SelectiveClassifier

__all__ = ["CalibratedClassifier", "ConformalClassifier", "SelectiveClassifier"]
