"""Unreadable inputs, invalid outputs and interrupted commands."""

import os
import signal
import struct

import pytest
from PIL import Image

import posthoc_uq as uq
from posthoc_uq.cli import assess
from tests.cli.commands import MODEL, PREPROCESS_FLAGS, run_assess, run_command
from tests.cli.image_variants import write_image_variants
from tests.support import (
    PIXELS,
    SampleCounter,
    Y,
    assert_close,
    create_network,
    write_image_directory,
)


def write_unreadable_files(directory):
    """Write files that sort before any other image, and return their number."""
    os.mkfifo(directory / "!fifo.png")
    (directory / "!broken_link.png").symlink_to("missing.png")
    (directory / "!link_loop.png").symlink_to("!link_loop.png")
    (directory / "!empty.jpg").touch()
    Image.new("L", (2_000_000, 1)).save(directory / "!!narrow.png")
    return 5


def test_image_variants_give_the_result_of_a_plain_png(root, tmp_path, monkeypatch, capsys):
    paths = write_image_variants(tmp_path / "=variants")
    monkeypatch.chdir(tmp_path)
    table = run_assess(root, "=variants", tmp_path / "out.csv")
    assert sorted(table.index) == sorted(f"'{path.relative_to(tmp_path)}" for path in paths)
    expected = uq.load(root / "model.uq", create_network()).predict_uncertainty(PIXELS[:1])[0]
    assert_close(table["uncertainty"], expected)
    assert "Ignored 2 file(s)" in capsys.readouterr().err


def test_assess_writes_a_row_for_every_problematic_file(root, tmp_path):
    directory, image = tmp_path / "images", Image.fromarray(PIXELS[0])
    directory.mkdir()
    unreadable_count = write_unreadable_files(directory)
    # Orientation 6, and XResolution with the type ASCII instead of RATIONAL.
    entries = struct.pack("<HHI4sHHI4s", 274, 3, 1, b"\6", 282, 2, 3, b"72")
    image.save(directory / "exif.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    image.save(directory / os.fsdecode(b"latin-1 \xe9.png"))
    table = run_assess(root, directory, tmp_path / "out.csv")
    assert table["error"].notna().tolist() == [True] * unreadable_count + [False] * 2


@pytest.mark.parametrize("command", ["fit", "report"])
def test_training_commands_skip_unreadable_files(command, tmp_path, capsys):
    write_image_directory(tmp_path / "digits", PIXELS[:200], Y[:200])
    unreadable_count = write_unreadable_files(tmp_path / "digits/0")
    (tmp_path / "digits/1/notes.txt").touch()
    for path in list((tmp_path / "digits/2").iterdir()):
        path.rename(path.with_name(os.fsdecode(b"\xe9") + path.name))
    options = (*PREPROCESS_FLAGS, "-o", tmp_path / "output")
    assert run_command(command, MODEL, tmp_path / "digits", *options) == 0
    stderr = capsys.readouterr().err
    assert stderr.count("Skipped.") == unreadable_count and "Ignored 1 file(s)" in stderr


def test_no_readable_image_gives_status_1_and_a_complete_csv(root, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    (tmp_path / "images").mkdir()
    (tmp_path / "images/empty.jpg").touch()
    Image.new("L", (100, 100)).save(tmp_path / "images/large.png")
    table = run_assess(root, tmp_path / "images", tmp_path / "out.csv", expected_status=1)
    assert "cannot identify" in table["error"].iloc[0] and "limit" in table["error"].iloc[1]


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("assess model.uq digits", "model.uq"),
        ("assess model.uq digits", "digits/0/0000.png"),
        ("assess model.uq digits", "symbolic_link"),
        (f"fit {MODEL} digits", "hard_link"),
        (f"fit {MODEL} digits --checkpoint model.uq", "model.uq"),
        ("fit output_test_nets:create digits", "output_test_nets.py"),
        (f"report {MODEL} digits --ood ood", "ood/0000.png"),
    ],
)
def test_output_must_not_be_an_input(command, target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    paths = write_image_directory(tmp_path / "digits", PIXELS[:2], [0, 1])
    write_image_directory(tmp_path, PIXELS[:1], ["ood"])
    (tmp_path / "symbolic_link").symlink_to(paths[0])
    (tmp_path / "hard_link").hardlink_to(paths[1])
    for name in ("model.uq", "output_test_nets.py"):
        (tmp_path / name).write_text("# An input.")
    expected = (tmp_path / target).read_bytes()
    assert run_command(*command.split(), "-o", target) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert (tmp_path / target).read_bytes() == expected


@pytest.mark.parametrize("command", [f"fit {MODEL}", f"report {MODEL}", "assess model.uq"])
@pytest.mark.parametrize("output_path", ["missing/output", "negatives"])
def test_unwritable_output_fails_before_the_model_runs(
    root, command, output_path, monkeypatch, capsys
):
    monkeypatch.chdir(root)
    SampleCounter.count = 0
    assert run_command(*command.split(), "digits", "-o", output_path) == 1
    assert "Cannot write" in capsys.readouterr().err and SampleCounter.count == 0


def test_sigterm_removes_the_temporary_file_and_keeps_the_old_output(root, tmp_path, monkeypatch):
    def raise_sigterm(*args):
        assert len(list(tmp_path.iterdir())) == 2
        assert signal.getsignal(signal.SIGTERM) is not previous_handler
        signal.raise_signal(signal.SIGTERM)

    previous_handler, output_path = signal.getsignal(signal.SIGTERM), tmp_path / "out.csv"
    output_path.write_text("old")
    monkeypatch.setattr(assess, "_assess_images", raise_sigterm)
    options = ("--model", MODEL, "-o", output_path)
    assert run_command("assess", root / "model.uq", root / "negatives", *options) == 143
    assert list(tmp_path.iterdir()) == [output_path] and output_path.read_text() == "old"
    assert signal.getsignal(signal.SIGTERM) is previous_handler
