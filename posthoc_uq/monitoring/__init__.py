"""Drift detection, and accuracy estimation without labels."""

from posthoc_uq.monitoring.monitor import DriftMonitor
from posthoc_uq.monitoring.result import DriftResult

__all__ = ["DriftMonitor", "DriftResult"]
