"""The input of a segmentation head, and its geometry relative to the model's output."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from posthoc_uq._utils.validation import check_choice, check_integer

INTERPOLATION_MODES = ("nearest", "nearest-exact", "bilinear", "bicubic")
MAX_KERNEL_SIZE = 7

type ImageSize = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class DenseLayout:
    """The kernel of the final convolution, and the interpolation that follows it."""

    kernel_size: int = 1
    mode: str = "nearest"
    align_corners: bool = False

    def __post_init__(self) -> None:
        check_integer("kernel_size", self.kernel_size, 1, MAX_KERNEL_SIZE)
        check_choice("mode", self.mode, INTERPOLATION_MODES)


@dataclass(frozen=True)
class FeatureMaps:
    """Maps (N, C, h, w). The features of a position are its patch, in the order (row, column, C).

    The head is linear, so interpolating features and interpolating logits give the same result.
    """

    values: Tensor
    layout: DenseLayout
    output_size: ImageSize

    @classmethod
    def from_logits(cls, logits: Tensor) -> FeatureMaps:
        """Return (N, K, H, W) logits as the input of a head without layers."""
        return cls(logits, DenseLayout(), (int(logits.shape[2]), int(logits.shape[3])))

    @classmethod
    def from_pixels(cls, pixels: Tensor) -> FeatureMaps:
        """Return the (N, P, D) features of single pixels as images of one row."""
        return cls(pixels.transpose(1, 2)[:, :, None], DenseLayout(), (1, pixels.shape[1]))

    @property
    def feature_count(self) -> int:
        """The number of features of one pixel."""
        return self.values.shape[1] * self.layout.kernel_size**2

    @property
    def geometry(self) -> tuple[object, ...]:
        """A key that is equal for maps whose positions have the same interpolation weights."""
        return (*self.values.shape[2:], self.layout.mode, self.layout.align_corners)

    def select(self, indices: slice | Tensor | np.ndarray) -> FeatureMaps:
        """Return the samples at `indices`."""
        return dataclasses.replace(self, values=self.values[indices])

    def get_patches(self, output_rows: slice) -> Tensor:
        """Return the features (N, r, w, D) of the r rows that `output_rows` are computed from."""
        rows, margin = self._get_source_rows(output_rows), self.layout.kernel_size // 2
        start, stop = rows.start - margin, rows.stop + margin
        height, width = self.values.shape[2:]
        x = self.values[:, :, max(start, 0) : stop].permute(0, 2, 3, 1)
        if not margin:
            return x
        x = F.pad(x, (0, 0, margin, margin, max(-start, 0), max(stop - height, 0)))
        offsets = itertools.product(range(self.layout.kernel_size), repeat=2)
        row_count = rows.stop - rows.start
        return torch.cat([x[:, i : i + row_count, j : j + width] for i, j in offsets], dim=3)

    def upsample(self, x: Tensor, output_rows: slice) -> Tensor:
        """Interpolate (N, r, w, C), a function of `get_patches`, to the (N, R, W, C) of the output.

        The result is stored channel by channel, so that a reduction over few classes is vectorized.
        """
        x, layout = x.permute(3, 0, 1, 2).contiguous(), self.layout
        if tuple(self.values.shape[2:]) != self.output_size:
            align_corners = None if "nearest" in layout.mode else layout.align_corners
            width = self.output_size[1]
            if layout.mode == "bicubic":  # It has no faster, one-dimensional form.
                size = (x.shape[2], width)
                planes = F.interpolate(x, size, mode="bicubic", align_corners=align_corners)
            else:
                mode = layout.mode.replace("bilinear", "linear")
                planes = F.interpolate(
                    x.flatten(0, 1), width, mode=mode, align_corners=align_corners
                )
            planes = planes.flatten(0, -3)
            indices, weights = (array[output_rows] for array in self._get_taps(0))
            matrix = np.zeros((len(indices), x.shape[2]))
            np.add.at(matrix, (np.arange(len(indices))[:, None], indices - indices.min()), weights)
            rows = torch.tensor(matrix, dtype=x.dtype, device=x.device)
            x = torch.bmm(rows.expand(planes.shape[0], -1, -1), planes).unflatten(0, x.shape[:2])
        return x.permute(1, 2, 3, 0)

    def sample_pixels(self, positions: np.ndarray) -> Tensor:
        """Return the features (N, P, D) of the output pixels with the flat indices `positions`."""
        taps = []
        for axis, coordinates in enumerate(np.divmod(positions, self.output_size[1])):
            indices, weights = (array[coordinates] for array in self._get_taps(axis))
            kernel_size, length = self.layout.kernel_size, self.values.shape[2 + axis]
            indices = indices.T[:, :, None] + np.arange(kernel_size) - kernel_size // 2
            clipped = indices.clip(0, length - 1)  # Each is (tap, pixel, offset in the kernel).
            taps.append(list(zip(clipped, weights.T[:, :, None] * (indices == clipped))))
        x = self.values.flatten(2).transpose(1, 2)
        total = x.new_zeros(())
        for (rows, row_weights), (columns, column_weights) in itertools.product(*taps):
            flat = rows[:, :, None] * self.values.shape[3] + columns[:, None]
            factors = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 1)
            gathered = x[:, torch.tensor(flat.ravel(), device=x.device)]
            total = total + gathered * torch.tensor(factors, dtype=x.dtype, device=x.device)
        return total.reshape(-1, len(positions), self.feature_count)

    def _get_source_rows(self, output_rows: slice) -> slice:
        indices = self._get_taps(0)[0][output_rows]
        return slice(int(indices.min()), int(indices.max()) + 1)

    def _get_taps(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        return compute_taps(int(self.values.shape[2 + axis]), self.output_size[axis], self.layout)


@functools.lru_cache(maxsize=64)
def compute_taps(
    input_length: int, output_length: int, layout: DenseLayout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input indices and weights, each (`output_length`, T), of ``F.interpolate``.

    It uses NumPy, so that the results are constants in an exported graph.
    """
    outputs = np.arange(output_length, dtype=np.float32)
    scale = np.float32(input_length) / np.float32(output_length)
    if "nearest" in layout.mode or input_length == output_length:
        nearest = (outputs + (0.5 if layout.mode == "nearest-exact" else 0)) * scale
        return nearest.astype(int).clip(max=input_length - 1)[:, None], np.ones((output_length, 1))
    if layout.align_corners:
        sources = np.linspace(0, input_length - 1, output_length)
    else:
        sources = (outputs.astype(float) + 0.5) * input_length / output_length - 0.5
    offsets = np.arange(2) if layout.mode == "bilinear" else np.arange(-1, 3)
    indices = np.floor(sources).astype(int)[:, None] + offsets
    d = abs(sources[:, None] - indices)
    if layout.mode == "bilinear":
        weights = 1 - d
    else:  # Keys's cubic kernel with a = -0.75.
        weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    return indices.clip(0, input_length - 1), weights
