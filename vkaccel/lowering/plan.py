"""What lowering gives the runtime: memory to set up and dispatches to record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.spirv import Module

VECTOR_BYTES = 16
# How far past the elements that it needs a kernel may read. Every tensor ends with this much padding.
OVERREAD_BYTES = 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padded(nbytes: int) -> int:
    """The bytes of device memory that a tensor of `nbytes` takes."""
    return round_up(nbytes, VECTOR_BYTES) + OVERREAD_BYTES


@dataclass(frozen=True, eq=False)
class Storage:
    """The memory of one tensor."""

    spec: TensorSpec

    @property
    def nbytes(self) -> int:
        return padded(self.spec.nbytes)


class Window(NamedTuple):
    """The bytes of a Storage that one binding covers."""

    storage: Storage
    offset: int
    nbytes: int
    written: bool

    @property
    def first_element(self) -> int:
        return self.offset // self.storage.spec.dtype.itemsize


class Kernel(NamedTuple):
    """A module with every specialization constant set: the whole key of a pipeline."""

    module: Module
    constants: tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Dispatch:
    kernel: Kernel
    windows: tuple[Window, ...]  # in the order of the module's bindings
    push_constants: tuple[int, ...]
    workgroups: tuple[int, int, int]
    loop_trips: int  # of one invocation
    work: int  # floating-point operations, or their worth in memory traffic


class Step(NamedTuple):
    dispatch: Dispatch
    after_barrier: bool


class Place(NamedTuple):
    pool: int
    offset: int


class Arena(NamedTuple):
    """Intermediate tensors, packed by lifetime into as few allocations as the device's limit allows."""

    pool_sizes: tuple[int, ...]
    places: Mapping[Storage, Place]


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    constants: Mapping[Storage, Array]
    arena: Arena
    submits: tuple[tuple[Step, ...], ...]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [step.dispatch for submit in self.submits for step in submit]
