"""Runs every kernel variant that a device has the features for, in every memory domain, and checks the results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from vkaccel.diagnostics.cases import Case, cases
from vkaccel.errors import UnsupportedError
from vkaccel.lowering import lower
from vkaccel.plan.limits import GPU_EXTRAS, IEEE_FLOATS, MATRICES, DeviceLimits
from vkaccel.plan.plan import Plan
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program


@dataclass(frozen=True)
class Outcome:
    case: str
    kernels: tuple[str, ...]
    memory: str  # a memory domain, or "numpy" for plain arrays
    passed: bool


def selftest(device: Device) -> Iterator[Outcome]:
    for case in cases():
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
    cpu, gpu = replace(limits, kernel_class="cpu"), replace(limits, kernel_class="gpu")
    for kernels in (cpu, gpu, gpu.without(MATRICES), gpu.without(*GPU_EXTRAS)):
        yield from product([kernels], (False, True))
        yield kernels.without(IEEE_FLOATS), False


def _run(device: Device, case: Case, plan: Plan, strict: bool) -> Iterator[Outcome]:
    names = tuple(dict.fromkeys(dispatch.kernel.module.name for dispatch in plan.dispatches))
    with Program(device, plan) as program:
        (output,) = program.outputs
        yield Outcome(case.name, names, "numpy", case.is_right(program.run(case.inputs)[output.name], strict))
        for memory in device.memory_domains:
            inputs = {name: device.tensor(values, memory) for name, values in case.inputs.items()}
            poisoned = device.tensor(np.full(output.shape, 99, output.dtype), memory)
            program.submit(inputs, out={output.name: poisoned}).result()
            yield Outcome(case.name, names, memory, case.is_right(poisoned.numpy(), strict))
