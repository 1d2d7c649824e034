"""Devices."""

import os
import threading
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from vkaccel.errors import InputError
from vkaccel.graph.arrays import as_array, as_shape, converted
from vkaccel.graph.dtypes import STORABLE, as_dtype, dtype_for
from vkaccel.native.adapters import Adapter, DeviceInfo, Selector, adapters, select
from vkaccel.native.backend import Backend
from vkaccel.native.cache_folder import tuned
from vkaccel.plan.limits import GPU_EXTRAS, DeviceLimits
from vkaccel.plan.plan import padded
from vkaccel.plan.specs import TensorSpec
from vkaccel.runtime.recent import Recent
from vkaccel.runtime.resource import Resource
from vkaccel.runtime.tensor import Tensor


def devices() -> list[DeviceInfo]:
    """The usable devices, best first. Raises NoDeviceError, with the cause, if there are none."""
    return [adapter.info for adapter in adapters()]


class Device(Resource[Backend]):
    """An open Vulkan device. Threads may share it."""

    def __init__(self, selector: Selector | None = None) -> None:
        """`selector` is an index into `devices()`, part of a name, or a UUID. The default is VKACCEL_DEVICE, else 0."""
        adapter = select(adapters(), _or_default(selector))
        self.info = adapter.info
        self.limits = _with_forced_kernels(replace(adapter.limits, tuned=tuned(adapter)))
        super().__init__(_backend_of(adapter))
        self.memory_domains = tuple(self._open_state().allocator.domains)
        self._children = weakref.WeakSet[Resource[Any]]()
        self._lock = threading.Lock()
        self._programs = Recent[Any]()  # those that the attention functions made

    def tensor(self, array: Any, memory: str = "device") -> Tensor:
        """A copy of `array`, with its dtype, except that float64 becomes float32."""
        values = as_array(array, "the array")
        values = converted(values, dtype_for(values, STORABLE), "the array")
        tensor = self.empty(values.shape, values.dtype, memory)
        tensor.write(values)
        return tensor

    def empty(self, shape: Iterable[int] | int, dtype: DTypeLike, memory: str = "device") -> Tensor:
        """A Tensor whose values are undefined until something writes them."""
        if memory not in self.memory_domains:
            raise InputError(f"this device offers no {memory!r} memory; choose from {list(self.memory_domains)}")
        spec, backend = TensorSpec("", as_shape(shape), as_dtype(dtype, STORABLE)), self._open_state()
        tensor = Tensor(self, spec, memory, backend.allocator.allocate(padded(spec.nbytes), memory))
        self._adopt(tensor)
        return tensor

    def close(self) -> None:
        """Waits for jobs in flight, and closes the device's Programs and Tensors."""
        with self._lock:
            backend, children = self._state, list(self._children)
            super().close()
        for child in children:
            child.close()
        if backend is not None and backend.context.failure is None:
            backend.queue.drain()

    def _adopt(self, child: Resource[Any]) -> None:
        with self._lock:
            self._open_state()
            self._children.add(child)

    def __repr__(self) -> str:
        return f"<Device {self.info.index}: {self.info.name}>"


_backends = weakref.WeakValueDictionary[DeviceInfo, Backend]()
_shared: dict[tuple[str, ...], Device] = {}
_shared_lock = threading.RLock()


def _backend_of(adapter: Adapter) -> Backend:
    """Devices on one GPU share it, so that a Tensor of one serves a Program of another."""
    with _shared_lock:
        backend = _backends.get(adapter.info)
        if backend is None or backend.context.failure is not None:
            backend = _backends[adapter.info] = Backend(adapter)
        return backend


def shared_device(device: Device | Selector | None) -> Device:
    """`device` itself, or the process's own Device for that selector, opened anew if it was closed or lost."""
    if isinstance(device, Device):
        return device
    key = (repr(_or_default(device)), os.environ.get("VKACCEL_KERNELS", ""))
    with _shared_lock:
        known = _shared.get(key)
        if known is None or known._state is None or known._state.context.failure is not None:
            known = _shared[key] = Device(device)
        return known


def _or_default(selector: Selector | None) -> Selector:
    return (os.environ.get("VKACCEL_DEVICE") or 0) if selector is None else selector


def _with_forced_kernels(limits: DeviceLimits) -> DeviceLimits:
    match os.environ.get("VKACCEL_KERNELS", ""):
        case "":
            return limits
        case "cpu" | "gpu" as forced:
            return replace(limits, kernel_class=forced)
        case "gpu-basic":
            return replace(limits, kernel_class="gpu").without(*GPU_EXTRAS)
        case other:
            raise InputError(f"VKACCEL_KERNELS is {other!r}; set it to 'cpu', 'gpu' or 'gpu-basic', or unset it")
