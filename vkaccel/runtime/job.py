"""A run that has been submitted."""

import math
import numbers
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from vkaccel.errors import Error, InputError
from vkaccel.native.deadline import Lock, in_time, time_left, within
from vkaccel.native.memory import Work
from vkaccel.runtime.ports import Download, Port
from vkaccel.runtime.run import Run
from vkaccel.runtime.steering import Steering

# `await` polls ever more slowly, so that it adds at most this much, or a tenth of the job's time, to a job.
_LONGEST_POLL_SECONDS = 0.005
# Control flow stands still between polls, so `await` drives it in turns of this length instead.
_STEERING_SECONDS = 0.001


def seconds(timeout: float | None) -> float:
    if timeout is not None and (not isinstance(timeout, numbers.Real) or math.isnan(timeout)):
        raise InputError(f"timeout is a number of seconds or None, not {timeout!r}")
    return math.inf if timeout is None else timeout


class Job:
    """Made by `Program.submit`. It keeps its buffers alive until it ends, even if it is dropped."""

    def __init__(self, work: Work, run: Run) -> None:
        self._work, self._brief = work, run.loaded.is_brief
        self._run: Run | None = run
        self._outputs: dict[str, Any] = {}
        self._failure: Error | None = None
        self._lock = Lock()
        run.slot.work, run.slot.job = work, weakref.ref(self)

    def done(self) -> bool:
        """Whether `result` would return without waiting for the device."""
        return self._work.wait(0)

    def cancel(self) -> None:
        """Stops control flow at its next decision, after which `result` raises InputError."""
        if isinstance(self._work, Steering):
            self._work.cancel()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name: arrays that the caller owns, or the Tensors given as `out`.

        Raises TimeoutError after `timeout` seconds. The job then goes on, and can be asked again.
        """
        try:
            self._collect() if timeout is None else within(seconds(timeout), self._collect)
        except TimeoutError:
            raise TimeoutError(f"the job is still running after {timeout} s") from None
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)
        return dict(self._outputs)

    def _collect(self) -> None:
        """Once the work has ended, moves the outputs out and frees the slot."""
        in_time(self._work.wait(time_left(), self._brief))
        with self._lock:
            if (run := self._run) is None:
                return
            if run.recorder.status is not None:
                fault = run.fault()
                self._failure = InputError(fault) if fault else getattr(self._work, "failure", None)
            self._outputs = run.outputs if self._failure is None else {}
            for name in self._outputs:
                while type(out := self._outputs[name]) in (Port, Download):
                    self._outputs[name] = out.take()
            run.slot.work = self._run = None

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio  # slow to import, and whoever awaits has it already

        clock = asyncio.get_running_loop().time
        start, steered = clock(), isinstance(self._work, Steering)
        while True:
            ended = within(-math.inf, self._work.wait, _STEERING_SECONDS * steered, self._brief)
            if ended:
                with suppress(TimeoutError):  # large outputs come out a piece at a time
                    return self.result(0)
            waited = clock() - start
            # The event loop cannot sleep for less than a millisecond, so until then it only yields.
            pause = 0 if ended or steered or waited < 0.002 else min(waited / 10, _LONGEST_POLL_SECONDS)
            try:
                if isinstance(self._work, Steering) and self._work.is_stalled:  # as when it needs a new plan
                    yield from asyncio.to_thread(self._work.wait, 0).__await__()
                yield from asyncio.sleep(pause).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
