"""The time and memory of `posthoc-uq report` and `posthoc-uq assess`."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import timm
import torch
from PIL import Image
from torch import nn

import posthoc_uq as uq
import posthoc_uq.reporting  # Import time is not measured.
from benchmarks import datasets
from benchmarks.speed.harness import measure_seconds, time_call, track_added_memory
from benchmarks.speed.plain import create_eval_transform
from benchmarks.tables import report_table, suppress_warnings
from posthoc_uq import cli


def create_small_network():
    """Return a small network with 2048 features, which fill the cache after 64,000 images."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 10))


def measure_command(*arguments):
    """Return the seconds of a command, and the peak memory of the whole process in MB."""
    uq.clear_cache()
    initial_memory = psutil.Process().memory_info().rss / 1e6
    with track_added_memory() as peak, contextlib.redirect_stdout(io.StringIO()):
        seconds, exit_status = time_call(lambda: cli.main(list(map(str, arguments))))
    assert exit_status == 0, f"posthoc-uq {arguments[0]} exited with status {exit_status}."
    return {"seconds": seconds, "peak memory (MB)": round(initial_memory + peak[0])}


def measure_forward_pass(directories):
    """Return the seconds that a plain ResNet-18 takes on the images in `directories`."""
    model = timm.create_model("resnet18", pretrained=True).eval()
    transform = create_eval_transform(model)
    paths = np.concatenate([uq.as_xy(directory)[0] for directory in directories])

    @torch.inference_mode()
    def run_model():
        for start in range(0, len(paths), 32):
            images = (Image.open(path).convert("RGB") for path in paths[start : start + 32])
            model(torch.stack([transform(image) for image in images]))

    return measure_seconds(run_model)


def measure_report(args, directory):
    """Return the rows of `report` and of its baseline, by title."""
    photos, textures, path = args.data / "photos", args.data / "textures", directory / "report.html"
    row = measure_command("report", "resnet18", photos, "--ood", textures, "-o", path)
    return {
        f"report, 770 files; writes {path.stat().st_size / 1e6:.1f} MB": row,
        "plain forward pass, same files": {"seconds": measure_forward_pass([photos, textures])},
    }


def measure_assess(directory):
    """Return the rows of `assess`, by title."""
    pixels = np.random.default_rng(0).integers(256, size=(200_000, 8, 8, 3), dtype=np.uint8)
    preprocess = {"input_size": (3, 8, 8), "mean": 0.5, "std": 0.5}
    clf = uq.SDCClassifier(uq.Backbone(create_small_network(), preprocess=preprocess), epochs=0)
    model_path, image_directory, rows = directory / "model.uq", directory / "images", {}
    uq.save(clf.fit(pixels[:9]), model_path)
    factory = "benchmarks.scale.commands:create_small_network"
    options = ("--model", factory, "-o", directory / "out.csv")
    image_directory.mkdir()
    for file_count, image in enumerate(pixels, 1):
        Image.fromarray(image).save(image_directory / f"{file_count}.bmp")
        if file_count % 100_000 == 0:
            title = f"assess, {file_count:,} files of 8 × 8"
            rows[title] = measure_command("assess", model_path, image_directory, *options)
    return rows


def main():
    args = datasets.create_data_parser(__doc__).parse_args()
    suppress_warnings()
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_report(args, Path(directory)) | measure_assess(Path(directory))
    report_table(args, "commands", pd.DataFrame(rows).T.rename_axis("job"))


if __name__ == "__main__":
    main()
