"""From a model to a Program."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vkaccel.compiler import Checked, Options, check_weights, checked, compile_model, planner_for
from vkaccel.errors import InputError, UnsupportedError
from vkaccel.files import ModelFiles, spooled_bytes
from vkaccel.formats import Model, read_model
from vkaccel.graph.ir import Graph
from vkaccel.native.adapters import Selector
from vkaccel.native.pipelines import Progress
from vkaccel.plan.specs import Array
from vkaccel.runtime.device import Device, shared_device
from vkaccel.runtime.program import Program, VaryingModel
from vkaccel.runtime.recipe import Recipe
from vkaccel.version import VERSION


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
    model, files = spooled_bytes(model) if isinstance(model, bytes | bytearray | memoryview) else model, ModelFiles()
    source = checked(read_model(model, files), constants)  # a fault in the model comes before the lack of a device
    program = program_of(source, shared_device(device), strict, optimize, progress)
    recipe = Recipe(model, files.stamps, constants)
    program._reduce = lambda: (_reopened, (VERSION, *recipe.model_and_constants(), strict, optimize))
    return program


def program_of(
    model: Checked, device: Device, strict: bool = False, optimize: bool = True, progress: Progress | None = None
) -> Program:
    options = options_for(device, strict, optimize)
    if isinstance(model, Graph):
        return Program(device, compile_model(model, options, device.limits), progress)
    check_weights(model, device.limits)
    plan = partial(planner_for(model, options), device.limits)
    return Program(device, VaryingModel(model.inputs, model.outputs, plan), progress)


def options_for(device: Device, strict: bool = False, optimize: bool = True) -> Options:
    """With constants folded on the device."""
    latest: list[Program] = []  # it keeps the pipelines, which the next group of constants is likely to need

    def evaluate(graph: Graph) -> dict[str, Array]:
        latest[:] = [Program(device, compile_model(graph, Options(strict), device.limits))]
        return latest[0].run()

    return Options(strict, optimize, evaluate)


def _reopened(version: str, model: Model, constants: Mapping[str, Any], strict: bool, optimize: bool) -> Program:
    if version != VERSION:
        raise UnsupportedError(
            f"the Program was pickled by vkaccel {version}; use one version, or load its model again"
        )
    return load(model, constants=constants, strict=strict, optimize=optimize)
