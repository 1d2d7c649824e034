"""A model that is ready to run on a device."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from vkaccel.errors import InputError, InvalidGraphError
from vkaccel.native.backend import Backend
from vkaccel.native.deadline import Lock, in_time, time_left, unhurried, within
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Progress
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.plan.evaluation import Contents
from vkaccel.plan.plan import Plan
from vkaccel.plan.sizes import hint
from vkaccel.plan.specs import Array, TensorSpec
from vkaccel.runtime.arguments import Arguments, InputContents, Signature, listed
from vkaccel.runtime.device import Device
from vkaccel.runtime.job import Job, seconds
from vkaccel.runtime.loaded import LoadedPlan
from vkaccel.runtime.plans import Choice, Plans, Shapes
from vkaccel.runtime.resource import Resource
from vkaccel.runtime.run import Run
from vkaccel.runtime.slot import RING_SLOTS, Pools, Ring
from vkaccel.runtime.steering import Steering
from vkaccel.runtime.tensor import Tensor

# For each event loop and Program, the semaphore at which tasks queue for the ring.
_turns = weakref.WeakKeyDictionary[object, weakref.WeakValueDictionary["Program", Any]]()


class VaryingModel(NamedTuple):
    """A model whose plans are made as runs need them."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    plan: Callable[[Shapes, Contents], Plan]


class _State:
    """All that closing a Program lets go of."""

    def __init__(
        self, backend: Backend, model: Plan | VaryingModel, progress: Progress | None, stopwatch: Stopwatch | None
    ) -> None:
        self.backend, self.signature = backend, Signature(_specs(model.inputs), _specs(model.outputs), backend.context)
        self.ring, self.pools, self.lock = Ring(backend.allocator), Pools(backend.allocator), Lock()
        self.variables: list[tuple[TensorSpec, Array, Buffer]] = []  # each with its initial value
        self._latest: tuple[Shapes, Choice] | None = None  # if the shapes alone decided it
        if isinstance(model, VaryingModel):
            self.plans = Plans(partial(_loaded, weakref.ref(backend), model, progress, stopwatch))
            return
        loaded = LoadedPlan(backend, model, progress, stopwatch)
        self.plans = Plans(lambda *_: loaded)
        self.variables = [(x.spec, initial, loaded.buffers[x]) for x, initial in model.variables.items()]
        sizes = loaded.evaluator(tuple(spec.shape for spec in self.signature.inputs), {})
        if sizes is not None and not loaded.is_steered:  # so that a lack of memory shows at load
            self.pools.reserve(loaded.layout(sizes).arena.pool_sizes)

    def choose(self, arguments: Arguments) -> tuple[Choice, dict[Hashable, Sequence[int]]]:
        """The plan for a run and its sizes, with the values of the inputs that those depend on."""
        latest = self._latest
        if latest is not None and latest[0] == arguments.shapes:
            return latest[1], {}
        arguments.check_shapes()
        contents = InputContents(arguments)
        choice = self.plans.choose(arguments.shapes, contents)
        if not contents and choice[1].preferred and not choice[0].plan.reads:
            self._latest = arguments.shapes, choice
        return choice, dict(contents)


def _specs(specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    """A Program that is given one Plan takes the sizes that the Plan was made for."""
    return tuple(spec._replace(shape=tuple(map(hint, spec.shape))) for spec in specs)


def _loaded(
    backend_ref: Callable[[], Backend | None],
    model: VaryingModel,
    progress: Progress | None,
    stopwatch: Stopwatch | None,
    shapes: Shapes,
    contents: Contents,
) -> LoadedPlan:
    """Jobs in flight hold this, and so it does not hold the Backend, whose end is what waits for them."""
    backend = backend_ref()
    assert backend is not None
    # A timeout would lose the plan, so it can come only before: for an event loop, or behind other work.
    in_time(time_left() > -math.inf)
    if not backend.allocator.domains["device"].visible and time_left() < math.inf:
        backend.queue.drain(time_left())
    try:
        plan = model.plan(shapes, contents)
    except InvalidGraphError as error:
        given = ", ".join(f"{spec.name!r} {list(shape)}" for spec, shape in zip(model.inputs, shapes, strict=True))
        raise InputError(f"the model cannot take {given}: {error}") from error
    return unhurried(LoadedPlan, backend, plan, progress, stopwatch)


class Program(Resource[_State]):
    """Made by `vkaccel.load`. Threads may share it."""

    _reduce: Callable[[], tuple[Any, ...]] | None = None  # says how to load it again

    def __init__(
        self,
        device: Device,
        model: Plan | VaryingModel,
        progress: Progress | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        super().__init__(_State(device._open_state(), model, progress, stopwatch))
        self.device, self.inputs, self.outputs = device, _specs(model.inputs), _specs(model.outputs)
        device._adopt(self)

    def run(self, inputs: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as arrays that the caller owns.

        A timeout, which raises TimeoutError, or an interrupt cancels any control flow that is left.
        """
        return self._run(inputs, None) if timeout is None else within(seconds(timeout), self._run, inputs, timeout)

    def _run(self, inputs: Mapping[str, Any] | None, timeout: float | None) -> dict[str, Array]:
        job = self.submit(inputs)
        try:
            return job.result(timeout)
        except BaseException:
            job.cancel()
            raise

    async def run_async(
        self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None
    ) -> dict[str, Any]:
        """As `await submit(...)`, but whatever `submit` would wait for, the event loop goes on."""
        import asyncio  # slow to import, and whoever awaits has it already

        loop_turns = _turns.setdefault(asyncio.get_running_loop(), weakref.WeakValueDictionary())
        async with loop_turns.setdefault(self, asyncio.Semaphore(RING_SLOTS)):
            await asyncio.sleep(0)  # or many tasks whose jobs end at once would hold up the loop together
            job, patience = None, 1.0
            with suppress(TimeoutError):
                job = within(-math.inf, self.submit, inputs, out)
            # A thread does the waiting, in bounded turns so that it does not long outlive a cancelled task.
            while job is None:
                with suppress(TimeoutError):
                    job = await asyncio.to_thread(within, patience, self.submit, inputs, out)
                patience *= 2
            return await job

    def submit(self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None) -> Job:
        """Starts a run. Arrays are copied before this returns; Tensors are bound, and `out` Tensors receive outputs."""
        state = self._open_state()
        arguments = state.signature.arguments(inputs, out)
        return self._start(state, arguments, *state.choose(arguments))[0]

    def _start(
        self,
        state: _State,
        arguments: Arguments,
        choice: Choice,
        contents: dict[Hashable, Sequence[int]],
        only_measures: bool = False,
    ) -> tuple[Job, Run]:
        backend, (loaded, sizes) = state.backend, choice
        with state.lock:
            backend.context.ensure_usable()
            slot = state.ring.free_slot()
            run = Run(slot, self.inputs, arguments.values, arguments.targets)
            run.shared += loaded.variables
            for buffer in run.shared:
                if buffer.last_use is not None:
                    buffer.settle()
            run.bind(backend, loaded, sizes, slot.pools if loaded.is_steered else state.pools, contents)
            if not loaded.is_steered:
                if run.recorder.status is not None:
                    run.recorder.status.clear()
                return Job(backend.queue.submit(run.recorder.batches[0], run.held, run.shared), run), run
            steering = Steering(backend, state.plans, run, arguments.shapes, contents, only_measures)
            job = Job(steering, run)
            if not (arguments.targets or loaded.variables):  # once the job is dropped, nothing can tell how it ends
                weakref.finalize(job, steering.cancel)
            return job, run

    def output_specs(self, inputs: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
        """What a run on these inputs gives, with a size for each symbolic dimension.

        If the device computes a size, this runs the model as far as that.
        """
        (loaded, sizes), _ = self._measure(inputs)
        shapes = loaded.output_shapes(sizes)
        return tuple([TensorSpec(x.name, shape, x.dtype) for x, shape in zip(self.outputs, shapes, strict=True)])

    def _choose(self, inputs: Mapping[str, Any]) -> None:
        state = self._open_state()
        state.choose(state.signature.arguments(inputs, None))

    def _measure(self, inputs: Mapping[str, Any]) -> tuple[Choice, Contents]:
        """The plan for these inputs with all its sizes, and the values that they depend on."""
        state = self._open_state()
        arguments = state.signature.arguments(inputs, None)
        choice, contents = state.choose(arguments)
        if choice[0].plan.reads:
            job, run = self._start(state, arguments, choice, contents, only_measures=True)
            job.result()
            choice = run.loaded, run.sizes
        return choice, contents

    @property
    def working_bytes(self) -> int:
        """The device memory that it holds besides its weights: the arena, and room for arrays on their way."""
        state = self._state
        return 0 if state is None else state.pools.nbytes + sum(slot.nbytes for slot in state.ring.slots)

    def variables(self) -> dict[str, Array]:
        """The values that the jobs submitted so far leave in the graph's variables, by name."""
        state = self._open_state()
        with state.lock:
            return {x.name: state.backend.transfers.download(buffer, x) for x, _, buffer in state.variables}

    def reset_variables(self) -> None:
        """Gives each variable its initial value, after the jobs submitted so far."""
        state = self._open_state()
        with state.lock:
            for _, initial, buffer in state.variables:
                state.backend.transfers.upload(buffer, initial)

    def close(self) -> None:
        super().close()
        self._reduce = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It reopens on the default device of the process that unpickles it, with its variables as they began."""
        self._open_state()
        if self._reduce is None:
            raise InputError("only a Program that vkaccel.load made can be pickled")
        return self._reduce()

    def __repr__(self) -> str:
        return f"<Program on {self.device.info.name}: {listed(self.inputs)} -> {listed(self.outputs)}>"
