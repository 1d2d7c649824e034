"""Takes a plan with control flow from stage to stage. It advances only while something waits for it."""

import math
import threading
from collections.abc import Sequence
from time import perf_counter

from vkaccel.lowering.plan import Stage
from vkaccel.native.memory import Buffer
from vkaccel.native.queue import Batch, Queue
from vkaccel.runtime.slot import Status


class Steering:
    def __init__(
        self,
        queue: Queue,
        stages: Sequence[Stage],
        batches: Sequence[Sequence[Batch]],
        status: Status,
        held: object,
        uses: Sequence[Buffer],
    ) -> None:
        self._queue, self._stages, self._batches, self._status, self._held = queue, stages, batches, status, held
        self._lock = threading.Lock()
        self._undecided: Stage | None = None  # the stage in flight, if more must follow it
        self._stopping = self.cancelled = False
        self._start(0, uses)

    def wait(self, timeout: float = math.inf, spin: bool = False) -> bool:
        """Whether the run has ended. A timeout of 0 takes one step at most."""
        deadline = perf_counter() + timeout
        while True:
            submission = self._submission
            if not submission.wait(deadline - perf_counter(), spin):
                return False
            with self._lock:
                if submission is self._submission:  # or another thread has taken this step
                    stage = self._undecided
                    if stage is None or self._stopping or self._status.fault() is not None:
                        self.cancelled |= stage is not None and self._stopping
                        self._undecided = self._held = None
                        return True
                    assert stage.otherwise is not None
                    self._start(stage.then if self._status.condition() else stage.otherwise)
            if perf_counter() >= deadline:
                return False

    def settle(self, timeout: float) -> bool:
        return self.wait(timeout)

    def cancel(self) -> None:
        """It takes no lock, since the garbage collector may call it from anywhere."""
        self._stopping = True

    def _start(self, number: int, uses: Sequence[Buffer] = ()) -> None:
        """Submits the stages from this one up to the next decision."""
        batches = list(self._batches[number])
        while (stage := self._stages[number]).otherwise is None and stage.then < len(self._stages):
            number = stage.then
            batches += self._batches[number]
        try:
            self._submission = self._queue.submit(batches, self._held, uses, self)
            self._undecided = None if stage.otherwise is None else stage
        except BaseException:  # some of the batches may have run, so the step cannot be taken again
            self.cancelled, self._undecided = True, None
            raise
