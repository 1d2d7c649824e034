"""From a model to a Program."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vkaccel import passes
from vkaccel.errors import InputError
from vkaccel.files import file_stamp
from vkaccel.formats import Model, read_model
from vkaccel.graph.ir import Graph, NeedsValues
from vkaccel.lowering import admit, lower
from vkaccel.lowering.plan import Plan
from vkaccel.lowering.planner import Family
from vkaccel.native.adapters import Selector
from vkaccel.native.pipelines import Progress
from vkaccel.passes.folding import Evaluator
from vkaccel.passes.fusion import fuse
from vkaccel.runtime.device import Device, shared_device
from vkaccel.runtime.flexible import FlexibleProgram
from vkaccel.runtime.program import Program
from vkaccel.runtime.recipe import Recipe

if TYPE_CHECKING:
    from vkaccel.formats.onnx.model import OnnxModel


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
    if constants is not None and not isinstance(constants, Mapping):
        raise InputError(f"constants is a dict of input names to arrays, not {type(constants).__name__}")
    paths = [Path(model).absolute()] if isinstance(model, str | os.PathLike) else []
    stamps: dict[Path, object] = {path: file_stamp(path) for path in paths}
    source = read_model(model)
    if paths and not isinstance(source, Graph):
        stamps |= source.translation.parser.stamps
    program = _program(source, constants, strict, optimize, device, progress)
    program._recipe = Recipe(model, stamps, constants, strict, optimize)
    return program


def _program(
    source: "Graph | OnnxModel",
    constants: Mapping[str, Any] | None,
    strict: bool,
    optimize: bool,
    device: Device | Selector | None,
    progress: Progress | None,
) -> Program:
    if isinstance(source, Graph):
        return Program(*planned(passes.prepare(source, constants), device, strict, optimize), progress)
    source = source.frozen(constants or {})
    if all(isinstance(size, int) for spec in source.inputs for size in spec.shape):
        with suppress(NeedsValues):
            graph = source.graph([spec.shape for spec in source.inputs], {})
            return Program(*planned(graph, device, strict, optimize), progress)
    opened = shared_device(device)
    source = source.with_constants_folded(evaluator(opened, strict)) if optimize else source
    return FlexibleProgram(opened, source, strict, optimize, progress)


def planned(
    graph: Graph, device: Device | Selector | None, strict: bool, optimize: bool = True, family: Family | None = None
) -> tuple[Device, Plan]:
    """Of a graph that has been prepared."""
    admit(graph)  # a fault in the model comes before the lack of a device
    opened = shared_device(device)
    graph = passes.optimize(graph, evaluator(opened, strict), strict) if optimize else graph
    return opened, lower(graph, opened.limits, strict, family)


def evaluator(device: Device, strict: bool) -> Evaluator:
    return lambda graph: Program(device, lower(fuse(graph), device.limits, strict)).run()
