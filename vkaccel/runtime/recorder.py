"""The recorded commands of one plan in one slot. A run at new sizes replays them; new buffers re-record only a few."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from vkaccel.lowering.memory import Layout
from vkaccel.lowering.memory.schedule import Step
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Barrier, Command, Compute, Copy, IndirectCompute, Recording
from vkaccel.native.descriptors import Binding, DescriptorSets
from vkaccel.native.memory import Buffer
from vkaccel.native.queue import Batch
from vkaccel.plan.evaluation import Sizes
from vkaccel.plan.plan import Dispatch, Storage
from vkaccel.plan.sizes import is_static
from vkaccel.runtime.loaded import LoadedPlan
from vkaccel.runtime.ports import Port
from vkaccel.runtime.status import Status

# Inputs this large go up on a copy engine, while earlier jobs compute. Smaller ones do not repay its extra submits.
OVERLAPPED_BYTES = 2**19
# Recording this many dispatches again costs less than starting another command buffer.
_SHORT_GAP = 2
_BETWEEN_DISPATCHES = Barrier("compute", "compute")
_AFTER_DISPATCHES = Barrier("compute", "copy host")

_Places: TypeAlias = Mapping[Storage, tuple[Buffer | int, int]]  # a number stands for an input's or an output's buffer


class _Segment(NamedTuple):
    """The commands of one command buffer."""

    commands: list[Command]
    is_open: bool  # it binds an input or an output


class Recorder:
    """It serves one job at a time. It holds neither its LoadedPlan nor the arena, so the job must."""

    def __init__(self, backend: Backend, loaded: LoadedPlan, layout: Layout, pools: Sequence[Buffer]) -> None:
        plan, self._context = loaded.plan, backend.context
        self.layout, self.pools = layout, [pool.extent for pool in pools]
        self.status = None if plan.status is None else Status(backend.allocator, plan.status, plan.faults)
        self._words: Port | None = None  # the parameters, if they vary
        if (parameters := loaded.fixed_parameters) is None:
            self._words = Port(backend.allocator, loaded.parameters.fixed.dtype, is_output=False)
            self._words.resize(loaded.parameters.fixed.shape)
            parameters = self._words.buffer
        self._parameters = parameters

        places = self._places(loaded, pools)
        wanted = [(loaded.pipelines[each.kernel], self._bindings(loaded, each, places)) for each in plan.dispatches]
        self._sets = DescriptorSets(self._context, wanted)
        self._numbers = {dispatch: number for number, dispatch in enumerate(plan.dispatches)}
        self._ports = {storage for storage, (buffer, _) in places.items() if isinstance(buffer, int)}

        self._open: list[Recording] = []  # those that are recorded again for new buffers
        self._own_commands: dict[Recording, list[Command]] = {}  # of the first and the last, which the copies join
        self._stages = [self._batches(loaded, number) for number in range(len(plan.stages))]
        self.batches = self._stages  # by stage
        self._sizes: Sizes | None = None
        self._bound: tuple[object, object, object] = None, None, None

    def set_sizes(self, loaded: LoadedPlan, sizes: Sizes) -> None:
        if self._words is not None and sizes is not self._sizes:
            words = loaded.parameters.fixed.copy()
            words[loaded.parameters.varying] = sizes.array[loaded.parameter_places].astype(np.uint32)
            self._words.put(words)
            self._sizes = sizes

    def bind(self, buffers: Sequence[Buffer], uploads: list[Copy], downloads: list[Copy]) -> None:
        """`buffers` hold the plan's inputs and its outputs."""
        extents = [buffer.extent for buffer in buffers]
        if (extents, uploads, downloads) == self._bound:
            return
        (old_extents, *old_copies), self._bound = self._bound, (None, None, None)  # in case of a failure
        if extents != old_extents:
            self._sets.bind(buffers)
        if [uploads, downloads] != old_copies:
            self._prepare_copies(uploads, downloads)
        for recording in self._own_commands if extents == old_extents else self._open:
            recording.record()
        self._bound = extents, uploads, downloads

    def commands(self, loaded: LoadedPlan, steps: Sequence[Step]) -> Iterator[Command]:
        for dispatch, after_barrier in steps:
            if after_barrier:
                yield _BETWEEN_DISPATCHES
            pipeline, descriptor_set = loaded.pipelines[dispatch.kernel], self._sets.handles + self._numbers[dispatch]
            compute: Command = Compute(pipeline, descriptor_set, dispatch.workgroups)
            if (offset := loaded.parameters.workgroups.get(dispatch)) is not None:
                compute = IndirectCompute(pipeline, descriptor_set, self._parameters, offset)
            yield from [compute] if loaded.stopwatch is None else loaded.stopwatch.timing(dispatch, compute)

    def _places(self, loaded: LoadedPlan, pools: Sequence[Buffer]) -> _Places:
        plan, arena = loaded.plan, self.layout.arena
        places: dict[Storage, tuple[Buffer | int, int]] = {x: (buffer, 0) for x, buffer in loaded.buffers.items()}
        places |= {storage: (pools[pool], offset) for storage, (pool, offset) in arena.places.items()}
        places |= {storage: (self._parameters, offset) for storage, offset in loaded.parameters.tables.items()}
        places |= {x: (number, 0) for number, x in enumerate((*plan.inputs.values(), *plan.outputs.values()))}
        if plan.status and self.status:
            places[plan.status] = self.status.buffer, 0
        return places

    def _bindings(self, loaded: LoadedPlan, dispatch: Dispatch, places: _Places) -> list[Binding]:
        kinds, arena = dispatch.kernel.module.bindings, self.layout.arena
        # A binding that the kernel declares and does not use gets a few bytes that nothing writes.
        spans = {"parameters": loaded.parameters.blocks[dispatch], "storage": (0, 16), "texels": (0, 16)}
        by_kind = {kind: Binding(kind, self._parameters, *span) for kind, span in spans.items()}
        bindings = [by_kind[kind] for kind in kinds]
        for number, (storage, offset, nbytes, _) in dispatch.windows.items():
            if not is_static(nbytes):  # all the room that the tensor has
                nbytes = arena.sizes.get(storage, loaded.plan.limits.whole_tensor_bytes)
            buffer, base = places[storage]
            bindings[number] = Binding(kinds[number], buffer, base + offset, nbytes)
        return bindings

    def _batches(self, loaded: LoadedPlan, number: int) -> list[Batch]:
        stages = loaded.plan.stages
        submits = [
            [_Segment(list(self.commands(loaded, part)), is_open) for part, is_open in self._segments(steps)]
            for steps in self.layout.stages[number]
        ]
        is_first, is_last = number == 0, number == len(stages) - 1
        # Each command buffer costs a driver some microseconds, so a stage's ends join their neighbours where they can.
        if not submits[0] or (is_first and not submits[0][0].is_open):
            submits[0].insert(0, _Segment([], is_first))
        if not submits[-1] or (is_last and not submits[-1][-1].is_open):
            submits[-1].append(_Segment([], is_last))
        if not is_first:  # after a Read, the parameters are new
            submits[0][0].commands[:0] = _opening(self._parameter_copies() if stages[number - 1].read else [])
        submits[-1][-1].commands.append(_AFTER_DISPATCHES)

        recordings = [[self._recording(segment) for segment in submit] for submit in submits]
        if is_first:
            self._first = recordings[0][0]
            self._own_commands[self._first] = submits[0][0].commands
        if is_last:
            self._last = recordings[-1][-1]
            self._own_commands[self._last] = submits[-1][-1].commands
        return list(map(Batch, recordings))

    def _segments(self, steps: Sequence[Step]) -> Iterator[tuple[Sequence[Step], bool]]:
        """Runs of steps that share a command buffer, each with whether it binds an input or an output."""
        runs: list[list[int]] = []
        for index, (dispatch, _) in enumerate(steps):
            if any(window.storage in self._ports for window in dispatch.windows.values()):
                if not runs or index - runs[-1][1] > _SHORT_GAP:
                    runs.append([index, index])
                runs[-1][1] = index + 1
        done = 0
        for start, stop in (*runs, [len(steps)] * 2):
            yield from (
                (part, is_open) for part, is_open in ((steps[done:start], False), (steps[start:stop], True)) if part
            )
            done = stop

    def _recording(self, segment: _Segment) -> Recording:
        recording = Recording(self._context)
        recording.prepare(segment.commands)
        if segment.is_open:
            self._open.append(recording)
        else:
            recording.record()
        return recording

    def _parameter_copies(self) -> list[Copy]:
        return [self._words.copy] if self._words and self._words.copy else []

    def _prepare_copies(self, uploads: list[Copy], downloads: list[Copy]) -> None:
        family, self.batches = self._context.adapter.upload_family, self._stages
        if family is not None and sum(copy.regions[0][2] for copy in uploads) >= OVERLAPPED_BYTES:
            upload = Batch([Recording(self._context, uploads, family)], is_upload=True)
            self.batches, uploads = [[upload, *self._stages[0]], *self._stages[1:]], []
        for recording, commands in self._own_commands.items():
            before = _opening(uploads + self._parameter_copies()) if recording is self._first else []
            after: list[Command] = (
                [*downloads, Barrier("copy", "host")] if recording is self._last and downloads else []
            )
            recording.prepare([*before, *commands, *after])


def _opening(copies: Sequence[Copy]) -> list[Command]:
    """Every job starts with a barrier, since jobs share the arena and may feed each other through Tensors.

    Copies touch only the memory of the job's own slot, so those of other jobs need not wait for them.
    """
    return [*copies, Barrier(later="compute indirect")] if copies else [_BETWEEN_DISPATCHES]
