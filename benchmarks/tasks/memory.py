"""The memory of AutoUQClassifier on generated images of 512 × 512 with 21 classes.

The model has the head of FCN, 512 features at a stride of 8, on a trunk of one convolution.
"""

import argparse
import tempfile

import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

import posthoc_uq as uq
from benchmarks.speed.harness import track_added_memory
from benchmarks.tables import add_output_argument, report_table, suppress_warnings


class GeneratedImages(torch.utils.data.Dataset):
    """Smooth random images, and noisy masks of the model's classes."""

    def __init__(self, model, image_count):
        self.model, self.image_count = model, image_count

    def __len__(self):
        return self.image_count

    @torch.no_grad()
    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        colors = torch.randn(1, 3, 16, 16, generator=generator)
        logits = self.model[:-1](F.interpolate(colors, scale_factor=8))[0]
        mask = (logits + torch.randn(logits.shape, generator=generator)).argmax(0).byte()
        image = F.interpolate(colors, scale_factor=32)[0]
        return image, mask.repeat_interleave(32, 0).repeat_interleave(32, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_output_argument(parser)
    parser.add_argument("--images", type=int, default=2000, help="(default: %(default)s)")
    args = parser.parse_args()
    suppress_warnings()
    torch.manual_seed(0)
    upsampling = nn.Upsample(scale_factor=8, mode="bilinear")
    model = nn.Sequential(nn.Conv2d(3, 512, 8, 8), nn.ReLU(), nn.Conv2d(512, 21, 1), upsampling)
    model[2].weight.data *= 20
    data, rows = GeneratedImages(model, args.images), []
    clf = uq.AutoUQClassifier(uq.Backbone(model, device="cpu"), max_error=0.3)
    with tempfile.TemporaryDirectory() as directory, track_added_memory() as peak:
        jobs = {
            "fit": lambda: clf.fit(data),
            "then assess, with PNG maps": lambda: clf.assess(data, map_directory=directory),
        }
        for job, function in jobs.items():
            function()
            rows.append({"job": job, "peak added memory (MB)": peak[0]})
    report_table(args, "segmentation_memory", pd.DataFrame(rows), "{:.0f}")


if __name__ == "__main__":
    main()
