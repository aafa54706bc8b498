"""Image directories and a fitted estimator, shared by the tests of the commands."""

import pytest

from tests.cli.commands import MODEL, PREPROCESS_FLAGS, run_command
from tests.support import PIXELS, Y, write_image_directory


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """Return a directory with digits/ (one file is truncated), negatives/ and model.uq."""
    root = tmp_path_factory.mktemp("cli")
    paths = write_image_directory(root / "digits", PIXELS, [f"={digit}" for digit in Y])
    write_image_directory(root / "negatives", 255 - PIXELS[:30], [""] * 30)
    (root / "digits/=3/truncated.png").write_bytes(paths[0].read_bytes()[:60])
    options = (*PREPROCESS_FLAGS, "--max-error", 0.1, "-o", root / "model.uq")
    assert run_command("fit", MODEL, root / "digits", *options) == 0
    return root
