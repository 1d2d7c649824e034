"""A Program's ring of slots, each with the memory of one job, and the arenas that jobs work in."""

from collections.abc import Callable, Sequence
from typing import Protocol

from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Allocator, Buffer, Work
from vkaccel.plan.specs import TensorSpec
from vkaccel.runtime.ports import Port

RING_SLOTS = 4


class Collectable(Protocol):
    def _collect(self) -> None:
        """Moves a job's outputs out of its slot."""


class Pools:
    """The memory of an arena. It serves every plan of a Program, and grows to the largest need."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.buffers: list[Buffer] = []

    def reserve(self, sizes: Sequence[int]) -> list[Buffer]:
        for number, nbytes in enumerate(sizes):
            if number >= len(self.buffers) or self.buffers[number].nbytes < nbytes:
                del self.buffers[number:]  # first, so that the old and the new need not fit together
                self.buffers.append(self._allocator.allocate(nbytes, "device"))
        return self.buffers[: len(sizes)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.copy())


class Slot:
    def __init__(self, allocator: Allocator, number: int) -> None:
        self._allocator, self.number = allocator, number
        self._ports: dict[tuple[str, bool], Port] = {}
        self.pools = Pools(allocator)  # for jobs with control flow, which interleave and so cannot share an arena
        self.work: Work | None = None  # that is using the slot
        self.job: Callable[[], Collectable | None]  # a weak reference, since the caller may drop it

    def port(self, spec: TensorSpec, is_output: bool) -> Port:
        """Made on first use, so that a tensor that is always bound as a Tensor takes no memory here."""
        port = self._ports.get((spec.name, is_output))
        if port is None:
            port = self._ports[spec.name, is_output] = Port(self._allocator, spec.dtype, is_output)
        return port

    @property
    def nbytes(self) -> int:
        return self.pools.nbytes + sum(max(port.capacity, 0) for port in list(self._ports.values()))


class Ring:
    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.slots: list[Slot] = []  # the one that was used last comes first

    def free_slot(self) -> Slot:
        """When every slot is taken, this waits for the oldest job and moves its outputs out."""
        for slot in self.slots:
            if slot.work is None:
                break
        else:
            if len(self.slots) < RING_SLOTS:
                self.slots.append(Slot(self._allocator, len(self.slots)))
            elif (work := self.slots[-1].work) is not None:
                in_time(work.wait(time_left()))
                if (job := self.slots[-1].job()) is not None:
                    job._collect()
            slot = self.slots[-1]
        if slot is not self.slots[0]:
            self.slots = [slot, *(other for other in self.slots if other is not slot)]
        return slot
