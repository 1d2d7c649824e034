"""Puts barriers between dispatches that depend on each other, and cuts the sequence into submits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from vkaccel.lowering.memory.arena import Arena
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Dispatch, Storage, Window

# Past this many independent accesses one more barrier costs nothing, and it keeps scheduling linear.
_MAX_UNORDERED = 128


class Step(NamedTuple):
    dispatch: Dispatch
    after_barrier: bool


Submit: TypeAlias = tuple[Step, ...]


class _Access(NamedTuple):
    memory: Storage | int
    start: int
    end: int
    written: bool

    def conflicts(self, other: "_Access") -> bool:
        overlap = self.memory == other.memory and self.start < other.end and other.start < self.end
        return overlap and (self.written or other.written)


def schedule(
    dispatches: Sequence[Dispatch], arena: Arena, bound: Callable[[int], int], limits: DeviceLimits
) -> tuple[Submit, ...]:
    submits: list[list[Step]] = [[]]
    total = 0
    for step in _with_barriers(dispatches, arena, bound):
        total += (work := bound(step.dispatch.work))
        if total > limits.max_submit_work and submits[-1]:
            submits.append([])
            total = work
        submits[-1].append(step)
    return tuple(map(tuple, submits))


def _with_barriers(dispatches: Sequence[Dispatch], arena: Arena, bound: Callable[[int], int]) -> Iterator[Step]:
    def access(window: Window) -> _Access:
        memory, base = arena.places.get(window.storage, (window.storage, 0))
        return _Access(memory, base + window.offset, base + window.offset + bound(window.nbytes), window.written)

    unordered: list[_Access] = []
    for dispatch in dispatches:
        accesses = [access(window) for window in dispatch.windows.values()]
        barrier = len(unordered) > _MAX_UNORDERED or any(new.conflicts(old) for new in accesses for old in unordered)
        unordered = accesses if barrier else unordered + accesses
        yield Step(dispatch, barrier)
