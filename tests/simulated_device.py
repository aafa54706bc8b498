"""A torch device whose operators run on the CPU, with the placement rules of CUDA.

It records every transfer and every read of a device value. Importing this module registers a
backend for the whole process, so only a subprocess imports it.
"""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from posthoc_uq._utils import devices

backend_registration._setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
DEVICE, HOST = torch.device("simulated:0"), torch.device("cpu")

aten = torch.ops.aten
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
VALUE_READING_OPERATORS = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal)


class Transfer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    byte_count: int


@dataclass
class DeviceLog:
    to_host: list[Transfer] = field(default_factory=list)
    to_device: list[Transfer] = field(default_factory=list)
    scalar_read_count: int = 0


class SimulatedTensor(torch.Tensor):
    """Reports `DEVICE` as its device, and keeps its values in the CPU tensor `storage_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(
                cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
            )
        self.storage_tensor = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return SIMULATOR.__torch_dispatch__(operator, types, args, kwargs)

    def __deepcopy__(self, memo):
        result = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            result = torch.nn.Parameter(result, self.requires_grad)
        return memo.setdefault(id(self), result)

    def __repr__(self):
        return f"SimulatedTensor({self.storage_tensor})"

    def numpy(self, *, force=False):
        if force:
            return self.detach().to(HOST).numpy()
        raise TypeError(f"A tensor on {DEVICE} has no NumPy view.")

    def tolist(self):
        return self.numpy(force=True).tolist()


def is_simulated(value):
    return isinstance(value, SimulatedTensor)


def map_leaves(function, value):
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


class DeviceSimulator(TorchDispatchMode):
    log, has_float64 = DeviceLog(), True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = []
        map_leaves(leaves.append, [*args, *kwargs.values()])
        requested_devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if not any(map(is_simulated, leaves)) and all(
            device.type != DEVICE.type for device in requested_devices
        ):
            return operator(*args, **kwargs)
        packet, returns_to_host = operator.overloadpacket, HOST in requested_devices
        if packet is aten.copy_:
            self._record_copy(args[1], is_simulated(args[0]))
        elif packet in (aten._to_copy, aten.to):
            returns_to_host |= operator is aten.to.other and not is_simulated(args[1])
            self._record_copy(args[0], not returns_to_host)
        else:
            self.log.scalar_read_count += packet in VALUE_READING_OPERATORS
            self._check_operands(operator, args, leaves)
        host_args = map_leaves(self._convert_to_host, args)
        host_kwargs = {key: self._convert_to_host(value) for key, value in kwargs.items()}
        result = operator(*host_args, **host_kwargs)
        if operator._schema.is_mutable and result is host_args[0]:
            if is_simulated(args[0]) and args[0].shape != result.shape:  # As after `resize_`.
                with torch._C._DisableTorchDispatch():
                    args[0].data = SimulatedTensor(result)
            return args[0]
        if returns_to_host:
            return result
        return map_leaves(self._wrap_result, result)

    def _record_copy(self, source, is_to_device):
        if is_simulated(source) != is_to_device:
            transfers = self.log.to_device if is_to_device else self.log.to_host
            transfers.append(Transfer(tuple(source.shape), str(source.dtype), source.nbytes))

    def _check_operands(self, operator, args, leaves):
        """Allow host tensors only as scalars, as indices, or as templates of a new tensor."""
        if operator.overloadpacket in INDEXING_OPERATORS:
            leaves = [args[0], *args[2:]]
        elif not any(map(is_simulated, leaves)):
            return
        if any(torch.is_tensor(x) and x.ndim and not is_simulated(x) for x in leaves):
            raise RuntimeError(f"{operator} has operands on both {DEVICE} and the host.")

    def _convert_to_host(self, value):
        if isinstance(value, torch.device):
            return HOST
        return value.storage_tensor if is_simulated(value) else value

    def _wrap_result(self, values):
        if not torch.is_tensor(values):
            return values
        if values.dtype == torch.float64 and not self.has_float64:
            raise TypeError(f"{DEVICE} does not support float64.")
        return SimulatedTensor(values)


class FunctionOverrides(TorchFunctionMode):
    """Adapts the calls that bypass the dispatcher, or that depend on the type of the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": args[0].device}
            args = args[1:]
        if function is torch.Tensor.__getitem__ and is_simulated(args[0]):
            args = args[0], torch.tensor(args[1]) if isinstance(args[1], list) else args[1]
        if function is torch.Tensor.quantile:  # Its ranks are float64 except on MPS.
            with mock.patch.object(SIMULATOR, "has_float64", True):
                return function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **(kwargs | {"device": None})).to(DEVICE)
        return function(*args, **kwargs)


SIMULATOR = DeviceSimulator()


def start_log():
    """Return an empty log, which records until the next call."""
    SIMULATOR.log = DeviceLog()
    return SIMULATOR.log


def supports_float64(device):
    return SIMULATOR.has_float64 or device.type == "cpu"


@contextlib.contextmanager
def enable_device(has_float64=True):
    """Make `DEVICE` usable on this thread. Without `has_float64` it rejects that dtype, as MPS."""
    SIMULATOR.has_float64 = has_float64
    original, create_generator = devices.supports_float64, torch.Generator
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("posthoc_uq.") and vars(module).get("supports_float64") is original:
                stack.enter_context(mock.patch.object(module, "supports_float64", supports_float64))
        stack.enter_context(mock.patch("torch.Generator", lambda device=None: create_generator()))
        stack.enter_context(SIMULATOR)
        stack.enter_context(FunctionOverrides())
        yield
