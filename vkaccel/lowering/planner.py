"""The state that operators share while they are lowered."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import FLOATS, INT32, Array, DType, Shape
from vkaccel.graph.ir import Operator, TensorSpec
from vkaccel.lowering.formula import Formula, rounded, with_views
from vkaccel.lowering.limits import IEEE_FLOATS, DeviceLimits
from vkaccel.lowering.plan import VECTOR_BYTES, Dispatch, Kernel, Storage, Window, round_up
from vkaccel.lowering.split import Axis, split
from vkaccel.lowering.views import Box, View
from vkaccel.spirv import modules

Candidate = TypeVar("Candidate")

# What moving one byte costs, in floating-point operations.
WORK_PER_BYTE = 16
# Constants up to this size are told apart by their values, and larger ones by their arrays.
_COMPARED_BYTES = 2**15


@dataclass
class OpenStage:
    number: int
    then: int
    otherwise: int | None = None
    dispatches: list[Dispatch] = field(default_factory=list)


class Family:
    """The plans of one model for different shapes. They share their weights, and as many pipelines as they can."""

    def __init__(self) -> None:
        self.storages = weakref.WeakValueDictionary[Hashable, Storage]()  # by what they hold


@dataclass(frozen=True)
class _Identity:
    """An array as a key. It holds the array, so that no other can take its address."""

    address: int
    array: Array = field(compare=False)


class Planner:
    def __init__(
        self, limits: DeviceLimits, strict: bool = False, most_faults: int = 0, family: Family | None = None
    ) -> None:
        self.limits, self.strict, self.shapes_vary = limits, strict, family is not None
        self.on_cpu = limits.kernel_class == "cpu"
        self.stages = [OpenStage(0, 1)]
        self.constants: dict[Storage, Callable[[], Array]] = {}
        self.variables: dict[str, tuple[View, Array]] = {}
        self.status = self.scratch("status", (1 + 3 * most_faults,), INT32)
        self.faults: list[tuple[str, str | None]] = []
        self.source: Operator | None = None  # what is being lowered
        self.choices: dict[str, tuple[tuple[str, ...], set[Operator | None]]] = {}
        self.needed: set[str] = set()  # the tensors that something reads
        self._storages = (family or Family()).storages

    def scratch(self, name: str, shape: Shape, dtype: DType) -> View:
        return View.of(Storage(TensorSpec(name, shape, dtype)))

    def constant(self, name: str, values: Array) -> View:
        """It is uploaded at load if a dispatch reads it."""
        small = values.nbytes <= _COMPARED_BYTES
        key = (values.dtype, values.shape, values.tobytes()) if small else _Identity(id(values), values)
        return self.derived(key, TensorSpec(name, values.shape, values.dtype), lambda: values)

    def derived(self, key: Hashable, spec: TensorSpec, make: Callable[[], Array]) -> View:
        """A constant that callers who give the same key share. It is not made unless it is needed."""
        storage = self._storages.setdefault(key, Storage(spec))
        self.constants.setdefault(storage, make)
        return View.of(storage)

    def is_constant(self, view: View) -> bool:
        return view.storage in self.constants

    def values(self, view: View) -> Array:
        """Of a constant."""
        return self.reader(view)()

    def reader(self, view: View) -> Callable[[], Array]:
        make, size = self.constants[view.storage], view.dtype.itemsize

        def read() -> Array:
            stored = np.ascontiguousarray(make()).reshape(-1).view(np.uint8)
            return np.ndarray(view.shape, view.dtype, stored.data, view.offset * size, [s * size for s in view.strides])

        return read

    def offers(self, kernel: str) -> bool:
        """Whether the device has the features for it."""
        module = modules().get(kernel) or modules().get(f"{kernel}.plain")
        if module is None or ("shaderFloat16" in module.features and not self.limits.half_subnormals):
            return False
        return module.features <= self.limits.features

    def loads_texels(self, kernel: str) -> bool:
        return self.on_cpu and self.offers(f"{kernel}.texels")

    def choose(self, site: str, candidates: Sequence[Candidate]) -> Candidate:
        """The one that tuning found for this site, or else the first. Each goes by its `str`."""
        named: dict[str, Candidate] = {}
        for candidate in candidates:
            named.setdefault(str(candidate), candidate)
        site = f"{self.limits.kernel_class}: {site}"
        self.choices.setdefault(site, (tuple(named), set()))[1].add(self.source)
        return named.get(self.limits.tuned.get(site, ""), candidates[0])

    def fault(self, before: str, after: str | None = None) -> int:
        """Where in the status a kernel reports a bad value. If the message has two parts, the value goes between."""
        self.faults.append((f"{self.source}: {before}", after))
        return 3 * len(self.faults) - 2

    def kernel(self, name: str, constants: Mapping[str, int]) -> Kernel:
        """Picks the variant: how it loads, and its float mode."""
        if self.loads_texels(name):
            name += ".texels"
            # Mesa 26's compiler crashes on 64-bit stores from 16 lanes.
            constants = {**constants, "LONG_STORES": self.limits.subgroup_size <= 8}
        if name not in modules():
            strict = self.strict and f"{name}.strict" in modules()
            name += ".strict" if strict else ".ieee" if IEEE_FLOATS in self.limits.features else ".plain"
        module = modules()[name]
        precision = {"EXACT_DIVISION": self.limits.exact_division, "HALF_SUBNORMALS": self.limits.half_subnormals}
        constants = {**constants, **{key: value for key, value in precision.items() if key in module.constants}}
        assert constants.keys() <= module.constants.keys(), f"{name} has constants {sorted(module.constants)}"
        if missing := module.features - self.limits.features:
            advice = "load without strict=True, or use" if self.strict else "use"
            raise UnsupportedError(f"the device lacks {', '.join(sorted(missing))}; {advice} another device")
        return Kernel(module, tuple(sorted(constants.items())))

    def window(self, view: View, *, written: bool = False) -> Window:
        """A binding that holds as much of the view as lies in its Storage."""
        storage, size, alignment = view.storage, view.dtype.itemsize, self.limits.offset_alignment
        if storage.nbytes > self.limits.max_allocation:
            raise UnsupportedError(
                f"tensor {storage.spec} takes {storage.nbytes:,} bytes, but this device allocates at most "
                f"{self.limits.max_allocation:,} at once; use a smaller batch or another device"
            )
        bounds = view.bounds
        first = min(max(bounds.start * size, 0), storage.spec.nbytes - 1)
        end = min(round_up(max(bounds.stop * size, first + 1), VECTOR_BYTES), storage.nbytes)
        offset = first // alignment * alignment
        return Window(storage, offset, end - offset, written)

    def emit(self, axes: Sequence[Axis], build: Callable[[Box], Dispatch]) -> None:
        """Covers `axes` with as few dispatches as the device's budgets allow. If it fails, it adds none."""
        self.stages[-1].dispatches += [replace(each, source=self.source) for each in split(axes, build, self.limits)]

    def next_stage(self) -> OpenStage:
        """Ends the current stage, which it returns."""
        self.stages.append(OpenStage(len(self.stages), len(self.stages) + 1))
        return self.stages[-2]


class Epilogue(NamedTuple):
    """Elementwise work on an operator's result, which is OWN in the formula."""

    formula: Formula
    result: TensorSpec


class Node(NamedTuple):
    """An operator that is being lowered. A lowering returns the views of its results."""

    planner: Planner
    operator: Operator
    inputs: Sequence[View]
    results: Sequence[TensorSpec]
    epilogue: Epilogue | None = None

    @property
    def result(self) -> TensorSpec:
        return self.results[0]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operator.attributes.get(name, default)

    def values(self, operand: int) -> list[Any]:
        """Of an operand that is a constant vector."""
        return list(self.planner.values(self.inputs[operand]).tolist())

    def target(self) -> View:
        stored = self.result if self.epilogue is None else self.epilogue.result
        return self.planner.scratch(stored.name, self.result.shape, stored.dtype)

    def finished(self, formula: Formula) -> Formula:
        """What to store in the target, given a formula for the operator's result before it is rounded."""
        result = rounded(formula, self.result.dtype) if self.result.dtype in FLOATS else formula
        return result if self.epilogue is None else with_views(self.epilogue.formula, lambda view: view, own=result)
