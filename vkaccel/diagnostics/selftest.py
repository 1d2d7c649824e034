"""Runs every kernel variant that a device has the features for, in every memory domain, and checks the results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from vkaccel.diagnostics.oracles import ascending_sum, matmul_error
from vkaccel.errors import UnsupportedError
from vkaccel.graph.builder import GraphBuilder
from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import Graph
from vkaccel.lowering import lower
from vkaccel.lowering.limits import IEEE_FLOATS, DeviceLimits
from vkaccel.lowering.plan import Plan
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program


@dataclass(frozen=True)
class Outcome:
    case: str
    kernels: tuple[str, ...]
    memory: str  # a memory domain, or "numpy" for plain arrays
    passed: bool


@dataclass(frozen=True)
class _Case:
    name: str
    graph: Graph
    inputs: Mapping[str, Array]
    is_right: Callable[[Array, bool], bool]  # given the output and whether the run was strict


def selftest(device: Device) -> Iterator[Outcome]:
    for case in _cases():
        seen = set()
        for limits, strict in _variants(device.limits):
            try:
                plan = lower(case.graph, limits, strict)
            except UnsupportedError:
                continue
            if (kernels := tuple(dispatch.kernel for dispatch in plan.dispatches)) not in seen:
                seen.add(kernels)
                yield from _run(device, case, plan, strict)


def _variants(limits: DeviceLimits) -> Iterator[tuple[DeviceLimits, bool]]:
    for kernels in (replace(limits, kernel_class="cpu"), replace(limits, kernel_class="gpu")):
        yield from product([kernels], (False, True))
        yield replace(kernels, features=kernels.features - {IEEE_FLOATS}), False


def _run(device: Device, case: _Case, plan: Plan, strict: bool) -> Iterator[Outcome]:
    names = tuple(dict.fromkeys(dispatch.kernel.module.name for dispatch in plan.dispatches))
    with Program(device, plan) as program:
        (output,) = program.outputs
        yield Outcome(case.name, names, "numpy", case.is_right(program.run(case.inputs)[output.name], strict))
        for memory in device.memory_domains:
            inputs = {name: device.tensor(values, memory) for name, values in case.inputs.items()}
            poisoned = device.tensor(np.full(output.shape, np.nan, output.dtype), memory)
            program.submit(inputs, out={output.name: poisoned}).result()
            yield Outcome(case.name, names, memory, case.is_right(poisoned.numpy(), strict))


def _cases() -> Iterator[_Case]:
    random = np.random.default_rng(0)
    yield _identity(random.integers(0, 2**32, 70_001, np.uint32))  # NaNs and subnormals among them
    for batch, m, k, n, frozen in [
        (2, 131, 53, 141, False),
        (2, 67, 53, 41, False),
        (1, 128, 64, 256, True),
        (1, 1, 1000, 1100, True),
        (1, 300, 257, 1, False),
        (1, 3, 40_000, 5, False),
    ]:
        yield _matmul(
            *(random.standard_normal((batch, *shape), np.float32) for shape in ((m, k), (k, n))), frozen=frozen
        )


def _identity(bits: Array) -> _Case:
    builder = GraphBuilder()
    graph = builder.build(builder.identity(builder.input("x", bits.shape)))
    inputs = {"x": bits.view(np.float32)}
    return _Case(f"IDENTITY {bits.size}", graph, inputs, lambda result, _: result.tobytes() == bits.tobytes())


def _matmul(*operands: Array, frozen: bool) -> _Case:
    a, b = operands
    builder = GraphBuilder()
    rhs = builder.constant(b) if frozen else builder.input("b", b.shape)
    graph = builder.build(builder.matmul(builder.input("a", a.shape), rhs))

    def is_right(result: Array, strict: bool) -> bool:
        return result.tobytes() == ascending_sum(a, b).tobytes() if strict else matmul_error(result, a, b) < 1

    name = f"MATMUL {'x'.join(map(str, (*a.shape, b.shape[2])))}{', constant weights' if frozen else ''}"
    return _Case(name, graph, {"a": a} if frozen else {"a": a, "b": b}, is_right)
