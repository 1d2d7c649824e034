"""Takes a run from stage to stage, deciding branches and reading sizes. It advances only while something waits for it.

A plan is chosen before the sizes that the device computes are known. If one turns out to need another plan, or more
room, the run starts again with what it has read. That is safe, since a model with such sizes has no variables.
"""

import math
import weakref
from collections.abc import Hashable, Sequence
from time import perf_counter

from vkaccel.errors import DeviceLostError, Error, InputError, UnsupportedError
from vkaccel.native.backend import Backend
from vkaccel.native.deadline import Lock
from vkaccel.native.memory import Buffer
from vkaccel.plan.plan import Read, Stage
from vkaccel.runtime.plans import Plans, Shapes
from vkaccel.runtime.run import Run

# Plans sum in different orders, so a size that is rounded from a float can differ between them. It must soon settle.
_MOST_CORRECTIONS = 16


class Steering:
    def __init__(
        self,
        backend: Backend,
        plans: Plans,
        run: Run,
        shapes: Shapes,
        contents: dict[Hashable, Sequence[int]],
        only_measures: bool = False,
    ) -> None:
        """`run` is bound. One that `only_measures` ends as soon as all its sizes are known."""
        # The Backend's end is what waits for jobs, so a job must not hold it.
        self._backend, self._queue = weakref.ref(backend), backend.queue
        self._plans, self._shapes, self._only_measures = plans, shapes, only_measures
        self._run: Run | None = run
        self.contents = contents
        self._lock = Lock()
        self._undecided: Stage | None = None  # the stage in flight, if more must follow it
        self._corrections = 0
        self._stopping = False
        self.is_stalled = False  # its next step needs more time than its caller had
        self.failure: Error | None = None
        self._start(run, 0, run.shared)

    def wait(self, timeout: float = math.inf, spin: bool = False) -> bool:
        """Whether the run has ended. A timeout of 0 takes one step at most."""
        deadline = perf_counter() + timeout
        while True:
            submission = self._submission
            if not submission.wait(deadline - perf_counter(), spin):
                return False
            try:
                with self._lock:
                    if submission is self._submission:  # or another thread has taken this step
                        self._step()
                    self.is_stalled = False
                    if self._run is None:
                        return True
            except TimeoutError:
                self.is_stalled = True
                return False
            if perf_counter() >= deadline:
                return False

    def settle(self, timeout: float) -> bool:
        return self.wait(timeout)

    def cancel(self) -> None:
        """It takes no lock, since the garbage collector may call it from anywhere."""
        self._stopping = True

    def _step(self) -> None:
        run, stage = self._run, self._undecided
        if run is None or stage is None or run.fault() is not None:
            self._run = None
            return
        assert run.recorder.status is not None
        try:
            if self._stopping:
                raise InputError("the job was cancelled, so it has no result")
            if stage.read is not None:
                self._after_read(run, stage, stage.read, run.recorder.status.elements(stage.read))
            else:
                assert stage.otherwise is not None
                self._start(run, stage.then if run.recorder.status.condition() else stage.otherwise)
        except TimeoutError:
            raise
        except BaseException as error:  # some of the batches may have run, so the step cannot be taken again
            self._run = None
            self.failure = (
                type(error)(*error.args) if isinstance(error, Error) else InputError("the job was interrupted")
            )
            if not isinstance(error, Error) or isinstance(error, DeviceLostError):
                raise

    def _after_read(self, run: Run, stage: Stage, read: Read, elements: list[int]) -> None:
        if (backend := self._backend()) is None:
            raise InputError("the Device was closed before the job's sizes were known")
        self._corrections += self.contents.get(read.key, elements) != elements
        if self._corrections > _MOST_CORRECTIONS:
            raise UnsupportedError(f"a size that comes from {read.spec} changes with the rounding of the device's sums")
        self.contents[read.key] = elements

        loaded, recorder, buffers = run.loaded, run.recorder, run.buffers
        is_last = read is loaded.plan.reads[-1]
        sizes = None if is_last and loaded.plan.is_partial else loaded.evaluator(self._shapes, self.contents)
        choice = self._plans.choose(self._shapes, self.contents) if sizes is None else (loaded, sizes)
        if self._only_measures and sizes is not None and is_last:
            run.sizes, run.outputs, self._run = sizes, {}, None
            return
        run.bind(backend, *choice, run.slot.pools, self.contents)
        # What earlier stages have computed lies in the arena and the outputs' buffers.
        goes_on = sizes is not None and run.recorder is recorder and run.buffers == buffers
        self._start(run, stage.then if goes_on else 0)

    def _start(self, run: Run, number: int, uses: Sequence[Buffer] = ()) -> None:
        """Submits the stages from this one up to the next decision."""
        stages, by_stage = run.loaded.plan.stages, run.recorder.batches
        if number == 0 and run.recorder.status is not None:
            run.recorder.status.clear()
        batches = list(by_stage[number])
        while not _ends_in_decision(stage := stages[number]) and stage.then < len(stages):
            number = stage.then
            batches += by_stage[number]
        self._submission = self._queue.submit(batches, run.held, uses, self)
        self._undecided = stage if _ends_in_decision(stage) else None


def _ends_in_decision(stage: Stage) -> bool:
    return stage.otherwise is not None or stage.read is not None
