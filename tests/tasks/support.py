"""Small trained segmentation and multi-label models, with held-out data."""

import copy
import functools

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

from tests.support import ALL_X, ALL_Y

PREPROCESS = {"input_size": (3, 16, 24), "mean": 0.0, "std": 1.0}
CLASS_COUNT = 3
LABEL_NAMES = ["even", "large", "closed", "prime"]  # Not sorted.


def create_scenes(sample_count, seed, size=(16, 24)):
    """Return uint8 images (N, H, W, 3), whose noise level varies, and their masks."""
    generator = torch.Generator().manual_seed(seed)
    fields = torch.randn(sample_count, CLASS_COUNT, 3, 4, generator=generator)
    masks = F.interpolate(fields, size, mode="bicubic").argmax(1)
    noise_levels = 0.7 * torch.rand(sample_count, 1, 1, 1, generator=generator)
    noise = noise_levels * torch.randn(sample_count, *size, 3, generator=generator)
    images = 0.4 + 0.2 * F.one_hot(masks, 3) + noise
    return (255 * images.clamp(0, 1)).byte().numpy(), masks.numpy()


def to_inputs(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


PIXELS, MASKS = create_scenes(200, 1)
IMAGES = to_inputs(PIXELS)


class SegmentationNet(nn.Module):
    """Convolutions at a lower resolution, a final convolution, and bilinear upsampling."""

    def __init__(self, class_count=CLASS_COUNT, stride=2, kernel_size=1):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride, 1), nn.ReLU(), nn.Conv2d(8, 12, 3, padding=1), nn.ReLU()
        )
        self.classifier = nn.Conv2d(12, class_count, kernel_size, padding="same")

    def forward(self, x):
        return upsample(self.classifier(self.body(x - 0.5)), x)


def upsample(logits, x):
    return F.interpolate(logits, x.shape[2:], mode="bilinear")


def train_model(create_model, seed, x, compute_loss):
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        model = create_model()
        optimizer = torch.optim.Adam(model.parameters(), 2e-2)
        for _ in range(100):
            indices = torch.randint(len(x), (32,))
            optimizer.zero_grad()
            compute_loss(model(x[indices]), indices).backward()
            optimizer.step()
    return model.eval()


@functools.cache
def _train_segmenter(seed, class_count, stride, kernel_size):
    pixels, masks = create_scenes(300, 0)
    masks = torch.from_numpy(masks)

    def compute_loss(logits, indices):
        if class_count == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], (masks[indices] == 1).float())
        return F.cross_entropy(logits, masks[indices])

    create_model = functools.partial(SegmentationNet, class_count, stride, kernel_size)
    return train_model(create_model, seed, to_inputs(pixels), compute_loss)


def create_segmenter(seed=0, class_count=CLASS_COUNT, stride=2, kernel_size=1):
    """Return a trained model, about 80 % accurate. With one output, class 1 is the foreground."""
    return copy.deepcopy(_train_segmenter(seed, class_count, stride, kernel_size))


def write_segmentation_manifest(root, pixels, masks):
    """Write PNG images and masks, and return the path of their manifest."""
    lines = ["path,mask"]
    for index, arrays in enumerate(zip(pixels, masks)):
        names = [f"{directory}/{index}.png" for directory in ("images", "labels")]
        for name, array in zip(names, arrays):
            (root / name).parent.mkdir(exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(root / name)
        lines.append(",".join(names))
    (root / "masks.csv").write_text("\n".join(lines))
    return root / "masks.csv"


_DIGITS = [(0, 2, 4, 6, 8), (5, 6, 7, 8, 9), (0, 6, 8, 9), (2, 3, 5, 7)]
_INDICATORS = np.column_stack([np.isin(ALL_Y, digits) for digits in _DIGITS]).astype(int)
DIGITS, INDICATORS = torch.from_numpy(ALL_X[500:1300]), _INDICATORS[500:1300]
DIGITS_TEST, INDICATORS_TEST = torch.from_numpy(ALL_X[1300:]), _INDICATORS[1300:]


@functools.cache
def _train_tagger(seed):
    def create_model():
        trunk = [nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(*trunk, nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, len(_DIGITS)))

    def compute_loss(logits, indices):
        return F.binary_cross_entropy_with_logits(
            logits, torch.tensor(_INDICATORS)[indices].float()
        )

    return train_model(create_model, seed, torch.from_numpy(ALL_X[:500]), compute_loss)


def create_tagger(seed=0):
    """Return a trained multi-label model of digits' properties, which outputs logits."""
    return copy.deepcopy(_train_tagger(seed))
