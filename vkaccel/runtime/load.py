"""From a model to a Program."""

from collections.abc import Mapping
from typing import Any

from vkaccel.formats import Model, read_model
from vkaccel.lowering import admit, lower
from vkaccel.native.adapters import Selector
from vkaccel.passes import prepare
from vkaccel.runtime.device import Device, shared_device
from vkaccel.runtime.program import Program


def load(
    model: Model,
    *,
    device: Device | Selector | None = None,
    constants: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Program:
    """Checks a model, and compiles it for a device.

    model:      a path, the bytes of a file, or a Graph
    device:     a Device, or a selector for one that all such loads share
    constants:  values for inputs that never change, which are then treated as CONST
    strict:     FP32 MATMUL sums in ascending k without fused multiply-add, so that devices agree bit for bit
    """
    graph = prepare(read_model(model), constants)
    admit(graph)  # a fault in the model comes before the lack of a device
    opened = shared_device(device)
    return Program(opened, lower(graph, opened.limits, strict))
