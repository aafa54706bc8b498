"""The public datasets that the benchmarks read; docs/benchmarks/data.rst has the layout."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.tables import add_output_argument

GRAYSCALE_DATASETS = ("mnist", "fashion")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def add_cache_argument(parser, directory_name):
    """Add the option --cache, whose default is `directory_name` in the user's cache directory."""
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "posthoc-uq" / directory_name,
        help="directory of the cached features (default: %(default)s)",
    )


def create_data_parser(description):
    """Return an argument parser with the options that locate datasets and trained networks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="directory of the datasets")
    parser.add_argument(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="directory of Fashion-MNIST's four .gz files (default: %(default)s)",
    )
    parser.add_argument(
        "--networks",
        type=Path,
        default=Path.home() / ".cache" / "posthoc-uq" / "networks",
        help="cache directory of the trained networks (default: %(default)s)",
    )
    add_output_argument(parser)
    return parser


def read_dataset(args, name, split="test"):
    """Return a dataset's images as floats in [0, 1] of shape (N, C, H, W), and its labels."""
    if name == "fashion":
        prefix = args.fashion / {"train": "train", "test": "t10k"}[split]
        images = _read_idx(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = _read_idx(f"{prefix}-labels-idx1-ubyte.gz", 8)
    else:
        split = "val" if name == "tinyimagenet" else split
        with np.load(args.data / f"{name}_{split}.npz") as file:
            images, labels = file["images"], file["labels"]
    pixels = torch.tensor(images).div(255)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
    return pixels.contiguous(), labels.astype(np.int64)


def _read_idx(path, header_size):
    with gzip.open(path) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header_size)


def preprocess_images(pixels, dataset):
    """Resize and normalize `pixels` for the networks trained on `dataset`."""
    size = 28 if dataset in GRAYSCALE_DATASETS else 32
    if pixels.shape[-1] != size:
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    if dataset in GRAYSCALE_DATASETS:
        return pixels.mean(1, keepdim=True)
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (IMAGENET_MEAN, IMAGENET_STD))
    return (pixels - mean) / std


def load_dataset(args, name, split="test", *, preprocess_as=None):
    """Return a dataset, preprocessed for the networks trained on it or on `preprocess_as`."""
    pixels, labels = read_dataset(args, name, split)
    return preprocess_images(pixels, preprocess_as or name), labels
