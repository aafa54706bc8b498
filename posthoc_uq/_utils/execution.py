"""Query and reset torch's execution modes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def is_tracing() -> bool:
    """Return whether the running code is being compiled or exported."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_eager_cpu(x: Tensor) -> bool:
    """Return whether branching on the values of `x` needs no synchronization or graph break."""
    return x.is_cpu and not is_tracing()


@contextlib.contextmanager
def reset_autograd_and_autocast() -> Iterator[None]:
    """Disable the caller's inference mode, autocast and gradient recording."""
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
