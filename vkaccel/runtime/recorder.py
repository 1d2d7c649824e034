"""Turns a Plan into submits for any set of input and output buffers, recording as little as it can."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from vkaccel.lowering.plan import Plan, Step, Storage
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Barrier, Binding, Command, Compute, Copy, Recording
from vkaccel.native.memory import Buffer
from vkaccel.native.queue import Batch
from vkaccel.runtime.recent import Recent
from vkaccel.runtime.residents import Residents

# How many sets of bound buffers a Program remembers the commands for.
CACHED_BINDINGS = 32
# Inputs this large go up on a copy engine, while earlier jobs compute. Smaller ones do not repay its extra submits.
OVERLAPPED_BYTES = 2**19
_BETWEEN_DISPATCHES = Barrier("compute", "compute")


class _Segment(NamedTuple):
    """Steps that share a command buffer. Those that touch no input or output are recorded only once."""

    steps: tuple[Step, ...]
    ports: tuple[Storage, ...]
    recordings: Recent[Recording]


class Recorder:
    """Owns an arena for a Plan. One thread uses it at a time."""

    def __init__(self, backend: Backend, plan: Plan, residents: Residents) -> None:
        self._context, self._residents = backend.context, residents
        ports = (*plan.inputs.values(), *plan.outputs.values(), *filter(None, [plan.status]))
        self._ports = {storage: number for number, storage in enumerate(ports)}
        pools = [backend.allocator.allocate(nbytes, "device") for nbytes in plan.arena.pool_sizes]
        self._places = {storage: (pools[pool], offset) for storage, (pool, offset) in plan.arena.places.items()}
        self._places |= {storage: (buffer, 0) for storage, buffer in residents.buffers.items()}
        self._stages = [[list(self._segments(steps)) for steps in stage.submits] for stage in plan.stages]
        self._batches = Recent[list[list[Batch]]](CACHED_BINDINGS)

    def batches(
        self, buffers: Sequence[Buffer], uploads: Sequence[Copy], downloads: Sequence[Copy]
    ) -> list[list[Batch]]:
        """By stage. `buffers` hold the plan's inputs, its outputs, and its status if it has one."""
        key = [buffer.place for buffer in buffers]
        if uploads or downloads:
            key += [buffer.place for copy in (*uploads, *downloads) for buffer in (copy.source, copy.target)]
        return self._batches.get(tuple(key), lambda: self._assemble(buffers, uploads, downloads))

    def _segments(self, steps: Sequence[Step]) -> Iterator[_Segment]:
        def ports(step: Step) -> list[Storage]:
            return [w.storage for w in step.dispatch.windows.values() if w.storage not in self._places]

        for _, group in groupby(steps, key=lambda step: bool(ports(step))):
            run = tuple(group)
            yield _Segment(
                run, tuple(dict.fromkeys(port for step in run for port in ports(step))), Recent(CACHED_BINDINGS)
            )

    def _assemble(
        self, buffers: Sequence[Buffer], uploads: Sequence[Copy], downloads: Sequence[Copy]
    ) -> list[list[Batch]]:
        context, family, stages = self._context, self._context.adapter.upload_family, []
        beside = family is not None and sum(copy.regions[0][2] for copy in uploads) >= OVERLAPPED_BYTES
        for stage in self._stages:
            submits = [[self._recording(segment, buffers) for segment in segments] for segments in stage]
            first, last = stage is self._stages[0], stage is self._stages[-1]
            # Every job starts with a barrier, since jobs share the arena and may feed each other through Tensors.
            # Copies touch only the memory of the job's own slot, so those of other jobs need not wait for them.
            opening: list[Command] = [*uploads, Barrier(later="compute")] if uploads and first and not beside else []
            closing: list[Command] = [*downloads, Barrier("copy", "host")] if downloads and last else []
            submits[0].insert(0, Recording(context, opening or [_BETWEEN_DISPATCHES]))
            submits[-1].append(Recording(context, [Barrier("compute", "copy host"), *closing]))
            stages.append([Batch(recordings) for recordings in submits])
        if beside:
            stages[0].insert(0, Batch([Recording(context, uploads, family)], is_upload=True))
        return stages

    def _recording(self, segment: _Segment, buffers: Sequence[Buffer]) -> Recording:
        key = tuple(buffers[self._ports[port]].place for port in segment.ports)
        return segment.recordings.get(
            key, lambda: Recording(self._context, list(self.commands(segment.steps, buffers)))
        )

    def commands(self, steps: Sequence[Step], buffers: Sequence[Buffer]) -> Iterator[Command]:
        for dispatch, after_barrier in steps:
            if after_barrier:
                yield _BETWEEN_DISPATCHES
            kinds = dispatch.kernel.module.bindings
            bindings = [
                self._residents.parameters(dispatch) if kind == "parameters" else self._residents.spare(kind)
                for kind in kinds
            ]
            for number, window in dispatch.windows.items():
                buffer, base = self._places.get(window.storage) or (buffers[self._ports[window.storage]], 0)
                bindings[number] = Binding(kinds[number], buffer, base + window.offset, window.nbytes)
            compute = Compute(self._residents.pipelines[dispatch.kernel], bindings, dispatch.workgroups)
            stopwatch = self._residents.stopwatch
            yield from [compute] if stopwatch is None else stopwatch.timing(dispatch, compute)
