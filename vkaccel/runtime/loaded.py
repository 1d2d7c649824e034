"""A Plan on a device: its pipelines and weights, the evaluator of its sizes, and a layout that has room for them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vkaccel.lowering.memory import Layout, lay_out
from vkaccel.native.backend import Backend
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Progress
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.plan.evaluation import Evaluator, Sizes
from vkaccel.plan.parameters import Parameters
from vkaccel.plan.plan import Plan
from vkaccel.plan.sizes import hint, is_static
from vkaccel.plan.specs import Array, Shape

# A tensor that varies gets at least this much room, and twice what it needs once it has outgrown that.
_LEAST_ROOM_BYTES, _GROWTH = 2**20, 2
# On a CPU device a spinning wait takes a core from the job, so only jobs with less work than this get one.
_BRIEF_CPU_WORK = 10**6


class _Room(NamedTuple):
    """A layout, and what says whether it suits a run."""

    layout: Layout
    bounds: Array  # of each size
    submit_terms: Array  # how often each of the varying amounts of work occurs in each submit
    submit_room: Array  # what each submit's budget leaves for them


class LoadedPlan:
    """Jobs in flight hold this, so it must not hold the Backend, whose end is what waits for them."""

    def __init__(
        self, backend: Backend, plan: Plan, progress: Progress | None = None, stopwatch: Stopwatch | None = None
    ) -> None:
        backend.context.ensure_usable()
        self.stopwatch = stopwatch
        self.pipelines = backend.pipelines.get((dispatch.kernel for dispatch in plan.dispatches), progress)
        self.buffers = {x: backend.transfers.filled(x.nbytes, [initial]) for x, initial in plan.variables.items()}
        self.variables = list(self.buffers.values())
        for storage, pieces in plan.constants.items():
            buffer = backend.constants.get(storage) or backend.transfers.filled(storage.nbytes, pieces())
            self.buffers[storage] = backend.constants[storage] = buffer
        self.plan = replace(plan, constants=dict.fromkeys(plan.constants, list))  # the weights are on the device now
        self.is_steered = len(plan.stages) > 1
        work = sum(hint(dispatch.work) for dispatch in plan.dispatches)
        self.is_brief = backend.context.adapter.info.kind != "cpu" or work < _BRIEF_CPU_WORK
        self.recorders: dict[int, Any] = {}  # the Recorder of each slot

        self.parameters = Parameters(plan)
        words, varies = self.parameters.fixed, bool(self.parameters.sizes)
        self.fixed_parameters: Buffer | None = None if varies else backend.transfers.filled(words.nbytes, [words])
        input_shapes, keys = [spec.shape for spec in plan.inputs], [read.key for read in plan.reads]
        self.evaluator = Evaluator(plan.trace, input_shapes, self._sizes(), keys)
        self.parameter_places = self._places(self.parameters.sizes)
        self._output_shapes = {spec.shape: None for spec in plan.outputs}
        self._latest_shapes: tuple[Sizes | None, list[Shape]] = None, []
        self._room: _Room | None = None
        ports = {*plan.inputs.values(), *plan.outputs.values()}
        stored = (window.storage for each in plan.dispatches for window in each.windows.values())
        self._tensors = self._places(dict.fromkeys(storage.nbytes for storage in stored if storage not in ports))
        self._works = self._places(dict.fromkeys(dispatch.work for dispatch in plan.dispatches))

    def _sizes(self) -> Iterator[int]:
        """All that a run must work out."""
        yield from self.parameters.sizes
        for dispatch in self.plan.dispatches:
            yield from (dispatch.work, *(window.nbytes for window in dispatch.windows.values()))
        yield from (size for spec in self.plan.outputs for size in spec.shape)
        yield from (part for fault in self.plan.faults for part in fault if not isinstance(part, str | None))

    def _places(self, sizes: Any) -> Array:
        return np.array([self.evaluator.places[size] for size in sizes if not is_static(size)], np.intp)

    def output_shapes(self, sizes: Sizes) -> list[Shape]:
        latest = self._latest_shapes
        if latest[0] is not sizes:
            value = self.evaluator.value
            found = {shape: tuple([value(size, sizes) for size in shape]) for shape in self._output_shapes}
            latest = self._latest_shapes = sizes, [found[spec.shape] for spec in self.plan.outputs]
        return latest[1]

    def layout(self, sizes: Sizes) -> Layout:
        """The same one, for as long as the sizes fit it."""
        room, values = self._room, sizes.array
        if room is None:
            hints = np.array([hint(size) for size in self.evaluator.places], np.int64)
            return self._laid_out(np.maximum(values, hints), _LEAST_ROOM_BYTES)
        if not values.size or (
            (values[self._tensors] <= room.bounds[self._tensors]).all()
            and (room.submit_terms @ values[self._works] <= room.submit_room).all()
        ):
            return room.layout
        return self._laid_out(np.maximum(room.bounds, _GROWTH * values), _LEAST_ROOM_BYTES)

    def tight_layout(self, sizes: Sizes) -> Layout:
        """One with no room to grow, for when memory is short."""
        return self._laid_out(np.maximum(sizes.array, 16), 0)

    def _laid_out(self, bounds: Array, least_bytes: int) -> Layout:
        limits, places = self.plan.limits, self.evaluator.places
        bounds[self._tensors] = bounds[self._tensors].clip(least_bytes).clip(max=limits.whole_tensor_bytes)
        listed = bounds.tolist()
        layout = lay_out(self.plan, lambda size: size if is_static(size) else listed[places[size]])

        submits, columns = [submit for stage in layout.stages for submit in stage], self._works.tolist()
        terms, room = np.zeros((len(submits), len(columns)), np.int64), np.full(len(submits), limits.max_submit_work)
        for number, submit in enumerate(submits):
            for dispatch, _ in submit:
                if is_static(dispatch.work):
                    room[number] -= dispatch.work
                else:
                    terms[number, columns.index(places[dispatch.work])] += 1
        self._room = _Room(layout, bounds, terms, room)
        return layout
