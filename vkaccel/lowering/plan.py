"""What lowering gives the runtime: memory to set up and dispatches to record."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import Operator, TensorSpec
from vkaccel.spirv import Module

VECTOR_BYTES = 16
# Every tensor ends with this much padding, so that a kernel can store its last run of elements whole.
PADDING_BYTES = 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def padded(nbytes: int) -> int:
    """The bytes of device memory that a tensor of `nbytes` takes."""
    return round_up(nbytes, VECTOR_BYTES) + PADDING_BYTES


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


class Kernel(NamedTuple):
    """A module with its specialization constants: the whole key of a pipeline."""

    module: Module
    constants: tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Dispatch:
    kernel: Kernel
    windows: Mapping[int, Window]  # by binding; the kernel leaves the other bindings alone
    parameters: Mapping[str, Any]  # integers, or nested sequences of them
    workgroups: tuple[int, int, int]
    loop_trips: int  # of one invocation
    work: int  # floating-point operations, or their worth in memory traffic
    flops: int = 0  # the useful ones of a product
    source: Operator | None = None  # None for the copy that fills an output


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


class Stage(NamedTuple):
    """Work that runs with no decision by the host. A plan without control flow has one."""

    submits: tuple[tuple[Step, ...], ...]
    then: int  # the stage that follows; the plan ends after the last
    otherwise: int | None  # if the stage sets the condition: the stage that follows when that is false


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: Mapping[TensorSpec, Storage]
    outputs: Mapping[TensorSpec, Storage]
    constants: Mapping[Storage, Callable[[], Array]]  # each is packed only if the device lacks it
    variables: Mapping[Storage, Array]  # with their initial values
    # The int32 words that the host reads: the condition, then for each fault whether it happened, and the
    # low and high halves of the value.
    status: Storage | None
    faults: tuple[tuple[str, str | None], ...]  # the message before and after the value; None if it shows no value
    arena: Arena
    stages: tuple[Stage, ...]
    # For each site that tuning can change: the candidates, of which the first is the default, and the operators there.
    choices: Mapping[str, tuple[tuple[str, ...], Set[Operator | None]]]

    @property
    def dispatches(self) -> list[Dispatch]:
        return [step.dispatch for stage in self.stages for submit in stage.submits for step in submit]
