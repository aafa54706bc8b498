"""Select the samples to label next, and find the labels that are likely to be wrong."""

from posthoc_uq.curation.label_issues import find_label_issues
from posthoc_uq.curation.selection import select_samples

__all__ = ["find_label_issues", "select_samples"]
