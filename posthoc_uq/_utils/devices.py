"""Device selection, and transfers between the host and a device."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from posthoc_uq._utils.exceptions import InvalidParameterError


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device that the `device` parameter names, with an index unless it is the CPU."""
    device_counts = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if isinstance(device, str) and device == "auto":
        device = next((name for name, count in device_counts.items() if count()), "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidParameterError(
            f"device must be 'auto' or a torch device; got {device!r}.", parameters=["device"]
        ) from error
    if resolved.type not in device_counts:
        return torch.device("cpu") if resolved.type == "cpu" else resolved
    if (resolved.index or 0) >= (count := device_counts[resolved.type]()):
        raise InvalidParameterError(
            f"device is {device!r}, but this machine has {count} {resolved.type} device(s).",
            parameters=["device"],
        )
    current_index = torch.cuda.current_device() if resolved.type == "cuda" else 0
    return torch.device(resolved.type, current_index if resolved.index is None else resolved.index)


def supports_float64(device: torch.device) -> bool:
    """Return whether `device` has double precision; MPS does not."""
    return device.type != "mps"


def to_float64(x: Tensor) -> Tensor:
    """Return `x` in double precision, on the CPU if its device lacks that dtype."""
    return (x if supports_float64(x.device) else x.cpu()).double()


def to_numpy(values: object) -> np.ndarray:
    """Return an array-like, or a tensor on any device, as an array."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return to_numpy(torch.stack(list(values)))
    return np.asarray(values)


@functools.cache
def _get_transfer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def allocate_staging_buffer(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return an uninitialized host tensor for a transfer to or from `device`.

    For CUDA it is pinned. torch's host allocator reuses a pinned block once its transfer ends.
    """
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def transfer_to_device(x: Tensor, device: torch.device) -> Tensor:
    """Return `x` on `device`. A host-to-CUDA copy runs on a side stream and does not block."""
    if not (x.is_cpu and device.type == "cuda"):
        return x.to(device)
    compute_stream = torch.cuda.current_stream(device)
    transfer_stream = _get_transfer_stream(device)
    with torch.cuda.stream(transfer_stream):
        result = x.pin_memory().to(device, non_blocking=True)
    compute_stream.wait_stream(transfer_stream)
    result.record_stream(compute_stream)
    return result


def gather_samples(x: Tensor, indices: Sequence[int] | np.ndarray) -> Tensor:
    """Return ``x[indices]``, without the synchronization that host indices cause on CUDA."""
    return x[transfer_to_device(torch.as_tensor(indices, dtype=torch.int64), x.device)]


class HostTransfer:
    """A copy of tensors to the host. From CUDA it is asynchronous, with one synchronization."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [x.to("cpu", non_blocking=x.is_cuda) for x in tensors]
        cuda_devices = {x.device for x in tensors if x.is_cuda}
        self._events = [torch.cuda.current_stream(d).record_event() for d in cuda_devices]

    def wait_for_arrays(self) -> list[np.ndarray]:
        """Block until the copy is complete, and return the values."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        return [x.numpy() for x in self._tensors]
