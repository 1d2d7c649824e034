"""Runs operator graphs on any Vulkan device."""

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
from vkaccel.graph.builder import GraphBuilder
from vkaccel.graph.ir import Graph, TensorSpec
from vkaccel.native.adapters import DeviceInfo
from vkaccel.runtime.attention import Gradients, attention, attention_backward, merge_attention, paged_attention
from vkaccel.runtime.device import Device, devices
from vkaccel.runtime.job import Job
from vkaccel.runtime.load import load
from vkaccel.runtime.program import Program
from vkaccel.runtime.tensor import Tensor

__version__ = "0.1.0"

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
