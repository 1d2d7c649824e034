"""Turns a Plan into submits for any set of input and output buffers, recording as little as it can."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from vkaccel.lowering.plan import Plan, Step, Storage
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Barrier, Binding, Command, Compute, Copy, Recording
from vkaccel.native.memory import Buffer
from vkaccel.native.queue import Batch

# How many sets of bound buffers a Program remembers the commands for.
CACHED_BINDINGS = 32

Value = TypeVar("Value")


class _Recent(Generic[Value]):
    def __init__(self) -> None:
        self._values = OrderedDict[Hashable, Value]()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key in self._values:
            self._values.move_to_end(key)
        else:
            self._values[key] = make()
            if len(self._values) > CACHED_BINDINGS:
                self._values.popitem(last=False)
        return self._values[key]


class _Segment(NamedTuple):
    """Steps that share a command buffer. Those that touch no input or output are recorded only once."""

    steps: tuple[Step, ...]
    ports: tuple[Storage, ...]
    recordings: _Recent[Recording]


class Recorder:
    """Owns a Plan's weights, arena and pipelines. One thread uses it at a time."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        backend.context.ensure_usable()
        self._context, self._ports = backend.context, (*plan.inputs, *plan.outputs)
        self._pipelines = {dispatch.kernel: backend.pipelines.get(dispatch.kernel) for dispatch in plan.dispatches}
        pools = [backend.allocator.allocate(nbytes, "device") for nbytes in plan.arena.pool_sizes]
        self._places = {storage: (pools[pool], offset) for storage, (pool, offset) in plan.arena.places.items()}
        for storage, values in plan.constants.items():
            buffer = backend.allocator.allocate(storage.nbytes, "device")
            backend.transfers.upload(buffer, values)
            self._places[storage] = (buffer, 0)
        self._submits = [list(self._segments(steps)) for steps in plan.submits]
        self._batches = _Recent[list[Batch]]()

    def batches(self, buffers: Sequence[Buffer], uploads: Sequence[Copy], downloads: Sequence[Copy]) -> list[Batch]:
        """`buffers` hold the plan's inputs, then its outputs."""
        key = [buffer.place for buffer in buffers]
        if uploads or downloads:
            key += [buffer.place for copy in (*uploads, *downloads) for buffer in (copy.source, copy.target)]
        return self._batches.get(tuple(key), lambda: self._assemble(buffers, uploads, downloads))

    def _segments(self, steps: Sequence[Step]) -> Iterator[_Segment]:
        def ports(step: Step) -> list[Storage]:
            return [window.storage for window in step.dispatch.windows if window.storage not in self._places]

        for _, group in groupby(steps, key=lambda step: bool(ports(step))):
            run = tuple(group)
            yield _Segment(run, tuple(dict.fromkeys(port for step in run for port in ports(step))), _Recent())

    def _assemble(self, buffers: Sequence[Buffer], uploads: Sequence[Copy], downloads: Sequence[Copy]) -> list[Batch]:
        bound = dict(zip(self._ports, buffers, strict=True))
        submits = [[self._recording(segment, bound) for segment in segments] for segments in self._submits]
        # Every job starts with a barrier, since jobs share the arena and may feed each other through Tensors.
        opening: list[Command] = [Barrier(), *uploads, Barrier()] if uploads else [Barrier()]
        closing: list[Command] = [Barrier(), *downloads] if downloads else []
        submits[0].insert(0, Recording(self._context, opening))
        submits[-1].append(Recording(self._context, [*closing, Barrier(for_host=True)]))
        return [Batch(recordings) for recordings in submits]

    def _recording(self, segment: _Segment, bound: Mapping[Storage, Buffer]) -> Recording:
        key = tuple(bound[port].place for port in segment.ports)
        return segment.recordings.get(key, lambda: Recording(self._context, list(self._commands(segment.steps, bound))))

    def _commands(self, steps: Sequence[Step], bound: Mapping[Storage, Buffer]) -> Iterator[Command]:
        for dispatch, after_barrier in steps:
            if after_barrier:
                yield Barrier()
            bindings = []
            for kind, window in zip(dispatch.kernel.module.bindings, dispatch.windows, strict=True):
                buffer, base = self._places.get(window.storage) or (bound[window.storage], 0)
                bindings.append(Binding(kind, buffer, base + window.offset, window.nbytes))
            yield Compute(self._pipelines[dispatch.kernel], bindings, dispatch.push_constants, dispatch.workgroups)
