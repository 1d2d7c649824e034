"""The state that operators share while they are lowered."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import FLOATS, INT32
from vkaccel.graph.ir import Operator
from vkaccel.lowering.formula import Formula, rounded, with_views
from vkaccel.lowering.split import Axis, split
from vkaccel.lowering.views import Box, View
from vkaccel.plan.limits import IEEE_FLOATS, DeviceLimits
from vkaccel.plan.plan import VECTOR_BYTES, Dispatch, Fault, Kernel, Pieces, Read, Source, Storage, Window, padded
from vkaccel.plan.sizes import ceil_div, round_up
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec
from vkaccel.plan.symbolic import NeedsExactSizes
from vkaccel.spirv import modules

Candidate = TypeVar("Candidate")

# What moving one byte costs, in floating-point operations.
WORK_PER_BYTE = 16
# Constants up to this size are told apart by their values, and larger ones by their arrays.
_COMPARED_BYTES = 2**15


@dataclass
class OpenStage:
    then: int
    otherwise: int | None = None
    read: Read | None = None
    dispatches: list[Dispatch] = field(default_factory=list)


class SharedWeights:
    """The constants of all the plans of one model. A packed weight is made and uploaded only if no other has it."""

    def __init__(self) -> None:
        self.storages = weakref.WeakValueDictionary[Hashable, Storage]()  # by what they hold


@dataclass(frozen=True)
class _Identity:
    """An array as a key. It holds the array, so that no other can take its address."""

    address: int
    array: Array = field(compare=False)


def check_allocation(spec: TensorSpec, limits: DeviceLimits) -> None:
    if (nbytes := padded(spec.nbytes)) > limits.max_allocation:
        raise UnsupportedError(
            f"tensor {spec} takes {nbytes:,} bytes, but this device allocates at most {limits.max_allocation:,} at "
            "once; use a smaller batch or another device"
        )


class Planner:
    def __init__(
        self,
        limits: DeviceLimits,
        strict: bool = False,
        weights: SharedWeights | None = None,
        most_faults: int = 0,
        most_read_bytes: int = 0,
    ) -> None:
        self.limits, self.strict, self.shapes_vary = limits, strict, weights is not None
        self.on_cpu = limits.kernel_class == "cpu"
        self.stages = [OpenStage(1)]
        self.constants: dict[Storage, Pieces] = {}
        self.variables: dict[str, tuple[View, Array]] = {}
        self.tables: dict[Storage, tuple[int, ...]] = {}
        self.read_offset = round_up(4 + 12 * most_faults, VECTOR_BYTES)  # in the status
        self.status = self.scratch("status", (ceil_div(self.read_offset + most_read_bytes, 4),), INT32)
        self.faults: list[Fault] = []
        self.operator: Operator | None = None  # what is being lowered
        self.choices: dict[str, tuple[tuple[str, ...], set[Source]]] = {}
        self.needed: set[str] = set()  # the tensors that something reads
        self._storages = (weights or SharedWeights()).storages

    @property
    def source(self) -> Source:
        if (operator := self.operator) is None:
            return Source()
        members = operator.attributes.get("members", [operator])
        return Source(tuple(member.kind for member in members), next(iter(operator.outputs), ""))

    def scratch(self, name: str, shape: Shape, dtype: DType) -> View:
        return View.of(Storage(TensorSpec(name, shape, dtype)))

    def constant(self, name: str, values: Array) -> View:
        """It is uploaded at load if a dispatch reads it."""
        small = values.nbytes <= _COMPARED_BYTES
        key = (values.dtype, values.shape, values.tobytes()) if small else _Identity(id(values), values)
        return self.derived(key, TensorSpec(name, values.shape, values.dtype), lambda: [values])

    def derived(self, key: Hashable, spec: TensorSpec, pieces: Pieces) -> View:
        """A constant that callers who give the same key share. It is not made unless it is needed."""
        storage = self._storages.setdefault(key, Storage(spec))
        self.constants.setdefault(storage, pieces)
        return View.of(storage)

    def is_constant(self, view: View) -> bool:
        return view.storage in self.constants and view.is_static

    def values(self, view: View) -> Array:
        """The values of a constant."""
        return self.reader(view)()

    def reader(self, view: View) -> Callable[[], Array]:
        pieces, size = self.constants[view.storage], view.dtype.itemsize

        def read() -> Array:
            flat = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in pieces()]
            stored = flat[0] if len(flat) == 1 else np.concatenate(flat)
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

    def fault(self, *message: str | int | None) -> int:
        """Where in the status a kernel reports a bad value. None stands for that value in the message."""
        self.faults.append((f"{self.operator}: ", *message))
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
        return Kernel(module, tuple(sorted((name, int(value)) for name, value in constants.items())))

    def window(self, view: View, *, written: bool = False) -> Window:
        """A binding that holds as much of the view as lies in its Storage."""
        storage, size, alignment = view.storage, view.dtype.itemsize, self.limits.offset_alignment
        if not view.is_static:  # descriptors must not change with the sizes, so it gets all of the tensor
            if storage.nbytes > self.limits.whole_tensor_bytes:
                raise NeedsExactSizes
            return Window(storage, 0, storage.nbytes, written)
        check_allocation(storage.spec, self.limits)
        bounds = view.bounds
        first = min(max(bounds.start * size, 0), storage.spec.nbytes - 1)
        end = min(round_up(max(bounds.stop * size, first + 1), VECTOR_BYTES), storage.nbytes)
        offset = first // alignment * alignment
        return Window(storage, offset, end - offset, written)

    def emit(self, axes: Sequence[Axis], build: Callable[[Box], Dispatch]) -> None:
        """Covers `axes` with as few dispatches as the device's budgets allow. If it fails, it adds none."""
        source = self.source
        self.stages[-1].dispatches += [replace(each, source=source) for each in split(axes, build, self.limits)]

    def next_stage(self) -> OpenStage:
        """Ends the current stage, which it returns."""
        self.stages.append(OpenStage(len(self.stages) + 1))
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
        """The elements of an operand that is a vector of constants or of sizes."""
        view = self.inputs[operand]
        return list(self.planner.tables.get(view.storage) or self.planner.values(view).tolist())

    def target(self) -> View:
        stored = self.result if self.epilogue is None else self.epilogue.result
        return self.planner.scratch(stored.name, self.result.shape, stored.dtype)

    def finished(self, formula: Formula) -> Formula:
        """What to store in the target, given a formula for the operator's result before it is rounded."""
        result = rounded(formula, self.result.dtype) if self.result.dtype in FLOATS else formula
        return result if self.epilogue is None else with_views(self.epilogue.formula, lambda view: view, own=result)
