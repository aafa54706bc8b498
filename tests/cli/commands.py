"""Run the commands in this process."""

import pandas as pd

from posthoc_uq.cli import main

MODEL = "tests.support:create_network"
PREPROCESS_FLAGS = "--input-size 1 8 8 --mean 0 --std 1".split()


def run_command(*args):
    return main([str(arg) for arg in args])


def run_assess(root, directory, output_path, *flags, expected_status=0):
    """Assess `directory` with the estimator of the `root` fixture, and return the CSV."""
    options = ("--model", MODEL, "-o", output_path, *flags)
    assert run_command("assess", root / "model.uq", directory, *options) == expected_status
    return pd.read_csv(output_path, index_col="path")
