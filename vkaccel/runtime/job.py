"""A run that has been submitted."""

import math
import numbers
import threading
import weakref
from collections.abc import Generator, Mapping
from typing import Any

from vkaccel.errors import InputError
from vkaccel.native.memory import Work
from vkaccel.runtime.slot import Port, Slot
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


def still_running(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the job is still running after {timeout} s")


class Job:
    """Made by `Program.submit`. It keeps its buffers alive until it ends, even if it is dropped."""

    def __init__(self, work: Work, slot: Slot, outputs: Mapping[str, Port | Tensor], brief: bool) -> None:
        self._work, self._brief = work, brief
        self._slot: Slot | None = slot
        self._outputs: Mapping[str, Any] = outputs
        self._failure: str | None = None
        self._lock = threading.Lock()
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
        if not self._collect(seconds(timeout)):
            raise still_running(timeout)
        if self._failure is not None:
            raise InputError(self._failure)
        return dict(self._outputs)

    def _collect(self, timeout: float = math.inf) -> bool:
        """Once the work has ended, moves the outputs out and frees the slot."""
        if not self._work.wait(timeout, self._brief):
            return False
        with self._lock:
            if (slot := self._slot) is not None:
                if slot.status is not None:
                    cancelled = isinstance(self._work, Steering) and self._work.cancelled
                    self._failure = "the job was cancelled, so it has no result" if cancelled else slot.status.fault()
                if self._failure is None:
                    self._outputs = {
                        name: out.take() if type(out) is Port else out for name, out in self._outputs.items()
                    }
                slot.work = self._slot = None
        return True

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio  # slow to import, and whoever awaits has it already

        clock = asyncio.get_running_loop().time
        start, steered = clock(), isinstance(self._work, Steering)
        while not self._work.wait(_STEERING_SECONDS * steered, self._brief):
            waited = clock() - start
            # The event loop cannot sleep for less than a millisecond, so until then it only yields.
            pause = 0 if steered or waited < 0.002 else min(waited / 10, _LONGEST_POLL_SECONDS)
            try:
                yield from asyncio.sleep(pause).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.result()
