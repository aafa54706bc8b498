"""Benchmarks of posthoc-uq. Run each as a module, from the repository root."""
