"""From a model to a Program."""

from collections.abc import Mapping
from typing import Any

from vkaccel import passes
from vkaccel.formats import Model, read_model
from vkaccel.graph.ir import Graph
from vkaccel.lowering import admit, lower
from vkaccel.lowering.plan import Plan
from vkaccel.native.adapters import Selector
from vkaccel.native.pipelines import Progress
from vkaccel.runtime.device import Device, shared_device
from vkaccel.runtime.program import Program


def load(
    model: Model,
    *,
    device: Device | Selector | None = None,
    constants: Mapping[str, Any] | None = None,
    strict: bool = False,
    optimize: bool = True,
    progress: Progress | None = None,
) -> Program:
    """Checks a model, and compiles it for a device.

    model:      a path, the bytes of a file, or a Graph
    device:     a Device, or a selector for one that all such loads share
    constants:  values for inputs that never change, which are then treated as CONST
    strict:     FP32 MATMUL sums in ascending k without fused multiply-add, so that devices agree bit for bit
    optimize:   fold constants and fuse operators
    progress:   called with the kernels compiled so far, and their number
    """
    return Program(*planned(passes.prepare(read_model(model), constants), device, strict, optimize), progress)


def planned(graph: Graph, device: Device | Selector | None, strict: bool, optimize: bool = True) -> tuple[Device, Plan]:
    """Of a graph that has been prepared."""
    admit(graph)  # a fault in the model comes before the lack of a device
    opened = shared_device(device)
    if optimize:
        graph = passes.optimize(graph, lambda part: Program(opened, lower(part, opened.limits, strict)).run(), strict)
    return opened, lower(graph, opened.limits, strict)
