"""Benchmarks of multi-label classification and semantic segmentation."""
