"""What lowering gives the runtime: tensors to hold and dispatches to record. Any size here may be Symbolic."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.sizes import round_up
from vkaccel.plan.specs import Array, TensorSpec
from vkaccel.plan.symbolic import Trace
from vkaccel.spirv import Module

VECTOR_BYTES = 16
# Every tensor ends with this much padding, so that a kernel can store its last run of elements whole.
PADDING_BYTES = 64

# It gives a constant's elements in order, a piece at a time, so that a large one is never whole in the host's memory.
Pieces: TypeAlias = Callable[[], Iterable[Array]]
# The parts of a message: text, sizes, and None for the bad value that a kernel reports.
Fault: TypeAlias = tuple[str | int | None, ...]


def padded(nbytes: int) -> int:
    """The bytes of device memory that a tensor of `nbytes` takes."""
    return round_up(nbytes, VECTOR_BYTES) + PADDING_BYTES


@dataclass(frozen=True, eq=False)
class Storage:
    """The memory of one tensor."""

    spec: TensorSpec

    @cached_property
    def nbytes(self) -> int:
        return padded(self.spec.nbytes)


class Window(NamedTuple):
    """The bytes of a Storage that one binding covers. If their number is Symbolic, they are all of it."""

    storage: Storage
    offset: int
    nbytes: int
    written: bool


class Kernel(NamedTuple):
    """A module with its specialization constants: the whole key of a pipeline."""

    module: Module
    constants: tuple[tuple[str, int], ...]


class Source(NamedTuple):
    """What a dispatch computes, in the graph's terms."""

    operators: tuple[str, ...] = ()  # none for the copy that fills an output
    result: str = ""


@dataclass(frozen=True, eq=False)
class Dispatch:
    kernel: Kernel
    windows: Mapping[int, Window]  # by binding; the kernel leaves the other bindings alone
    parameters: Mapping[str, Any]  # integers, or nested sequences of them
    workgroups: tuple[int, int, int]
    loop_trips: int  # of one invocation
    work: int  # floating-point operations, or their worth in memory traffic
    flops: int = 0  # the useful ones of a matmul
    source: Source = Source()  # noqa: RUF009


class Read(NamedTuple):
    """A small tensor that later sizes depend on. A stage leaves it in the status for the host."""

    key: Hashable
    spec: TensorSpec
    offset: int  # in bytes


class Stage(NamedTuple):
    """Work that runs with no decision by the host. A plan with no control flow and no Read has one."""

    dispatches: tuple[Dispatch, ...]
    then: int  # the stage that follows; the plan ends after the last
    otherwise: int | None = None  # if the stage sets the condition: the stage that follows when that is false
    read: Read | None = None


@dataclass(frozen=True, eq=False)
class Plan:
    limits: DeviceLimits
    trace: Trace  # whose guards say which shapes it serves
    inputs: Mapping[TensorSpec, Storage]
    outputs: Mapping[TensorSpec, Storage]
    constants: Mapping[Storage, Pieces]  # each is packed only if the device lacks it
    variables: Mapping[Storage, Array]  # with their initial values
    tables: Mapping[Storage, tuple[int, ...]]  # tensors of sizes, with their elements
    # The int32 words that the host reads: the condition; for each fault whether it happened, and the low and high
    # halves of the value; and a Read.
    status: Storage | None
    faults: tuple[Fault, ...]
    stages: tuple[Stage, ...]
    # For each site that tuning can change: the candidates, of which the first is the default, and the operators there.
    choices: Mapping[str, tuple[tuple[str, ...], Set[Source]]]

    @cached_property
    def dispatches(self) -> list[Dispatch]:
        return [dispatch for stage in self.stages for dispatch in stage.dispatches]

    @cached_property
    def reads(self) -> list[Read]:
        return [stage.read for stage in self.stages if stage.read]

    @property
    def is_partial(self) -> bool:
        """Whether it ends at its last Read, because the rest could not be planned without those values."""
        return bool(self.reads) and not self.outputs
