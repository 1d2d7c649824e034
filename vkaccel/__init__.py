"""Runs ONNX and TOSA models on any Vulkan device."""

from importlib import import_module
from typing import TYPE_CHECKING

from vkaccel.errors import (
    DeviceError,
    DeviceLostError,
    Error,
    InputError,
    InvalidGraphError,
    NoDeviceError,
    OutOfMemoryError,
    UnsupportedError,
)
from vkaccel.version import VERSION

if TYPE_CHECKING:
    from vkaccel.builder import Graph, GraphBuilder
    from vkaccel.native.adapters import DeviceInfo
    from vkaccel.plan.specs import TensorSpec
    from vkaccel.runtime.attention import Gradients, attention, attention_backward, merge_attention, paged_attention
    from vkaccel.runtime.device import Device, devices
    from vkaccel.runtime.job import Job
    from vkaccel.runtime.load import load
    from vkaccel.runtime.program import Program
    from vkaccel.runtime.tensor import Tensor
else:
    # The rest is imported on first use, so that a program which only may need vkaccel starts quickly.
    _HOMES = {
        "builder": "Graph GraphBuilder",
        "plan.specs": "TensorSpec",
        "native.adapters": "DeviceInfo",
        "runtime.attention": "Gradients attention attention_backward merge_attention paged_attention",
        "runtime.device": "Device devices",
        "runtime.job": "Job",
        "runtime.load": "load",
        "runtime.program": "Program",
        "runtime.tensor": "Tensor",
    }

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"{__name__}.{home}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]


__version__ = VERSION

__all__ = [
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "Error",
    "Gradients",
    "Graph",
    "GraphBuilder",
    "InputError",
    "InvalidGraphError",
    "Job",
    "NoDeviceError",
    "OutOfMemoryError",
    "Program",
    "Tensor",
    "TensorSpec",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "devices",
    "load",
    "merge_attention",
    "paged_attention",
]
