"""A run that has been submitted."""

import math
import numbers
import threading
from collections.abc import Generator, Mapping
from typing import Any

from vkaccel.errors import InputError
from vkaccel.native.queue import Submission
from vkaccel.runtime.slot import Port, Slot
from vkaccel.runtime.tensor import Tensor

# `await` polls ever more slowly, so that it adds at most this much, or a tenth of the job's time, to a job.
_LONGEST_POLL_SECONDS = 0.005


class Job:
    """Made by `Program.submit`. It keeps its buffers alive until it ends, even if it is dropped."""

    def __init__(self, submission: Submission, slot: Slot, outputs: Mapping[str, Port | Tensor], brief: bool) -> None:
        self._submission, self._brief = submission, brief
        self._slot: Slot | None = slot
        self._outputs: Mapping[str, Any] = outputs
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether `result` would return without waiting for the device."""
        return self._submission.wait(0)

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name: arrays that the caller owns, or the Tensors given as `out`.

        Raises TimeoutError after `timeout` seconds. The job then goes on, and can be asked again.
        """
        if timeout is not None and (not isinstance(timeout, numbers.Real) or math.isnan(timeout)):
            raise InputError(f"timeout is a number of seconds or None, not {timeout!r}")
        if not self._submission.wait(math.inf if timeout is None else timeout, self._brief):
            raise TimeoutError(f"the job is still running after {timeout} s")
        with self._lock:
            if self._slot is not None:
                self._outputs = {name: out.take() if type(out) is Port else out for name, out in self._outputs.items()}
                self._slot.job, self._slot = None, None
        return dict(self._outputs)

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        import asyncio  # slow to import, and whoever awaits has it already

        clock = asyncio.get_running_loop().time
        start = clock()
        while not self.done():
            waited = clock() - start
            # The event loop cannot sleep for less than a millisecond, so until then it only yields.
            yield from asyncio.sleep(0 if waited < 0.002 else min(waited / 10, _LONGEST_POLL_SECONDS)).__await__()
        return self.result()
