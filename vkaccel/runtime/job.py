"""A run that has been submitted."""

import math
import numbers
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from vkaccel.errors import InputError
from vkaccel.native.deadline import Lock, in_time, time_left, within
from vkaccel.native.memory import Work
from vkaccel.runtime.slot import Download, Port, Slot
from vkaccel.runtime.steering import Steering
from vkaccel.runtime.tensor import Tensor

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

    def __init__(self, work: Work, slot: Slot, outputs: dict[str, Port | Tensor], brief: bool) -> None:
        self._work, self._brief = work, brief
        self._slot: Slot | None = slot
        self._outputs: dict[str, Any] = outputs
        self._failure: str | None = None
        self._lock = Lock()
        slot.work, slot.job = work, weakref.ref(self)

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
            raise InputError(self._failure)
        return dict(self._outputs)

    def _collect(self) -> None:
        """Once the work has ended, moves the outputs out and frees the slot."""
        in_time(self._work.wait(time_left(), self._brief))
        with self._lock:
            if (slot := self._slot) is None:
                return
            if slot.status is not None:
                cancelled = isinstance(self._work, Steering) and self._work.cancelled
                self._failure = "the job was cancelled, so it has no result" if cancelled else slot.status.fault()
            for name in self._outputs if self._failure is None else ():
                while type(out := self._outputs[name]) in (Port, Download):
                    self._outputs[name] = out.take()
            slot.work = self._slot = None

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio  # slow to import, and whoever awaits has it already

        clock = asyncio.get_running_loop().time
        start, steered = clock(), isinstance(self._work, Steering)
        while True:
            ended = self._work.wait(_STEERING_SECONDS * steered, self._brief)
            if ended:
                with suppress(TimeoutError):  # large outputs come out a piece at a time
                    return self.result(0)
            waited = clock() - start
            # The event loop cannot sleep for less than a millisecond, so until then it only yields.
            pause = 0 if ended or steered or waited < 0.002 else min(waited / 10, _LONGEST_POLL_SECONDS)
            try:
                yield from asyncio.sleep(pause).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
