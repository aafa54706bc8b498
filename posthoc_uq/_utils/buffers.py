"""Concatenate batches into one preallocated tensor."""

import math

import psutil
import torch
from torch import Tensor

from posthoc_uq._utils.exceptions import InvalidInputError

_MIN_CHECKED_BYTES = 1 << 28


class SampleBuffer:
    """A tensor that is filled batch by batch, on the device of the batches.

    It grows geometrically if `sample_count` is None. `name` appears in the out-of-memory error.
    """

    def __init__(self, sample_count: int | None, name: str) -> None:
        self._expected_count, self._name = sample_count or 0, name
        self._tensor = torch.empty(0)
        self._length = 0

    def append(self, batch: Tensor) -> None:
        """Copy `batch` to the end of the buffer."""
        stop = self._length + len(batch)
        if self._length and len(batch) and batch.shape[1:] != self._tensor.shape[1:]:
            raise InvalidInputError(
                f"The {self._name} has the shape {tuple(batch.shape[1:])} for sample "
                f"{self._length}, but {tuple(self._tensor.shape[1:])} for the earlier ones. Pass "
                "images of one size at a time.",
                parameters=["X"],
            )
        if stop > len(self._tensor):
            shape = (max(self._expected_count, stop + self._length // 4), *batch.shape[1:])
            if batch.is_cpu:
                self._check_host_memory(shape, batch.itemsize)
            self._tensor = self._tensor.resize_(shape) if self._length else batch.new_empty(shape)
        if len(batch):
            self._tensor[self._length : stop] = batch
        self._length = stop

    def _check_host_memory(self, shape: tuple[int, ...], item_size: int) -> None:
        required = math.prod(shape) * item_size
        if required > _MIN_CHECKED_BYTES and required > (free := psutil.virtual_memory().available):
            raise MemoryError(
                f"The {self._name}, of shape {shape}, would take {required / 1e9:.1f} GB, but only "
                f"{free / 1e9:.1f} GB are available. Pass fewer samples at a time."
            )

    def to_tensor(self) -> Tensor:
        """Return the samples that were appended."""
        return self._tensor[: self._length]
