"""The state that operators share while they are lowered."""

from collections.abc import Callable, Hashable, Sequence

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import Array, DType, Shape
from vkaccel.graph.ir import Graph, TensorSpec
from vkaccel.lowering.limits import IEEE_FLOATS, DeviceLimits
from vkaccel.lowering.plan import OVERREAD_BYTES, VECTOR_BYTES, Dispatch, Kernel, Storage, Window, round_up
from vkaccel.lowering.split import Axis, Box, split
from vkaccel.spirv import modules

# What moving one byte costs, in floating-point operations.
WORK_PER_BYTE = 16


class Planner:
    def __init__(self, graph: Graph, limits: DeviceLimits, strict: bool) -> None:
        self.graph, self.limits, self.strict = graph, limits, strict
        self.dispatches: list[Dispatch] = []
        self.constants: dict[Storage, Array] = {}
        self._storages: dict[Hashable, Storage] = {}

    def storage(self, name: str) -> Storage:
        """Where a tensor of the graph lies."""
        if name in self.graph.constants:
            return self.constant(name, name, lambda: self.graph.constants[name])
        if name not in self._storages:
            self._storages[name] = self.scratch(*self.graph.tensors[name])
        return self._storages[name]

    def constant(self, key: Hashable, name: str, make: Callable[[], Array]) -> Storage:
        """Values that are uploaded at load. Callers that give the same key share them."""
        if key not in self._storages:
            values = make()
            self._storages[key] = self.scratch(name, values.shape, values.dtype)
            self.constants[self._storages[key]] = values
        return self._storages[key]

    def scratch(self, name: str, shape: Shape, dtype: DType) -> Storage:
        storage = Storage(TensorSpec(name, shape, dtype))
        if storage.nbytes > self.limits.max_allocation:
            raise UnsupportedError(
                f"tensor {storage.spec} takes {storage.nbytes:,} bytes, but this device allocates at most "
                f"{self.limits.max_allocation:,} at once; use a smaller batch or another device"
            )
        return storage

    def kernel(self, name: str, **constants: int) -> Kernel:
        """Picks the float mode of a kernel that has them."""
        if name not in modules():
            name += ".strict" if self.strict else ".ieee" if IEEE_FLOATS in self.limits.features else ".plain"
        module = modules()[name]
        assert constants.keys() == module.constants.keys(), f"{name} has constants {sorted(module.constants)}"
        if missing := module.features - self.limits.features:
            advice = "load without strict=True, or use" if self.strict else "use"
            raise UnsupportedError(f"the device lacks {', '.join(sorted(missing))}; {advice} another device")
        return Kernel(module, tuple(sorted(constants.items())))

    def window(self, storage: Storage, first: int, end: int, *, written: bool = False) -> Window:
        """A binding that holds elements `first` to `end` of a tensor."""
        itemsize = storage.spec.dtype.itemsize
        offset = first * itemsize // self.limits.offset_alignment * self.limits.offset_alignment
        stop = round_up(end * itemsize, VECTOR_BYTES) + (0 if written else OVERREAD_BYTES)
        return Window(storage, offset, stop - offset, written)

    def emit(self, axes: Sequence[Axis], build: Callable[[Box], Dispatch]) -> None:
        """Covers `axes` with as few dispatches as the device's budgets allow."""
        self.dispatches += split(axes, build, self.limits)
