"""The result of a drift test."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

type DriftType = Literal["label", "covariate"]


@dataclass(frozen=True, eq=False)
class DriftResult:
    """What :class:`DriftMonitor` reports for a batch, or for a stream so far.

    Parameters
    ----------
    p_value : float
        For the hypothesis that the new samples have the reference's distribution. In a stream, it
        never increases.
    is_drift : bool
        Whether `p_value` is at most the monitor's ``false_alarm_rate``.
    drift_type : {None, "label", "covariate"}
        None without drift; "label" if a change of the class proportions explains the outputs, and
        "covariate" otherwise. The type has no guarantee.
    estimated_accuracy : float
        Of the batch, or of a stream's last ``window_size`` groups. It has no guarantee.
    class_prior : ndarray of shape (n_classes,)
        The estimated class proportions of those samples, aligned with ``classes_``. It is
        unreliable under covariate shift.
    n_samples : int
        The number of samples in the batch, or in the stream so far.
    n_groups : int
        The number of independent ones: a group counts once, and so do duplicates.

    Examples
    --------
    >>> from posthoc_uq import DriftResult
    >>> DriftResult(0.001, True, "label", 0.9, [0.8, 0.2], 200, 200).drift_type
    'label'
    """

    p_value: float
    is_drift: bool
    drift_type: DriftType | None
    estimated_accuracy: float
    class_prior: np.ndarray = field(repr=False)
    n_samples: int
    n_groups: int
