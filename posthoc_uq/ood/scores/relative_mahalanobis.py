"""The relative Mahalanobis distance (Ren et al., 2021): min_k MD_k(x) - MD_0(x).

MD_0 is the distance under one Gaussian that is fitted to the samples of all classes.
"""

from posthoc_uq.ood.scores.mahalanobis import Mahalanobis


class RelativeMahalanobis(Mahalanobis):
    """The distance to the nearest class minus that to all data: ``method="relative_mahalanobis"``.

    Parameters
    ----------
    normalize, shrinkage
        As for :class:`Mahalanobis`.
    """

    requires, _is_relative = "classes", True
