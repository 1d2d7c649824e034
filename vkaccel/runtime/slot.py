"""The memory through which one job's NumPy inputs and outputs pass."""

import weakref
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.lowering.plan import Plan, padded
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Copy
from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Work
from vkaccel.native.transfer import typed_view
from vkaccel.runtime.recorder import Recorder

if TYPE_CHECKING:
    from vkaccel.runtime.job import Job

# The host copies about this much between looks at the deadline.
PIECE_BYTES = 2**22


def _pieces(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    if target.nbytes <= PIECE_BYTES:
        yield target, source
        return
    rows = PIECE_BYTES * len(target) // target.nbytes
    for first in range(0, len(target), rows or 1):
        at = slice(first, first + rows) if rows else first
        yield from _pieces(target[at], source[at])


def _copy(pieces: deque[tuple[Array, Array]]) -> None:
    """At least one piece is copied, so that a caller who keeps trying gets to the end."""
    while pieces:
        np.copyto(*pieces[0])
        pieces.popleft()
        in_time(not pieces or time_left() > 0)


class Port:
    """One input or output: the buffer that kernels bind, and the host's way to it.

    Where the device's memory is its own, that way is a mirror in the host's. Its copy runs as part of the job.
    """

    def __init__(self, backend: Backend, spec: TensorSpec, is_output: bool) -> None:
        self.buffer = self._host = backend.allocator.allocate(padded(spec.nbytes), "device")
        self.copy: Copy | None = None
        if not (self.buffer.kind.cached if is_output else self.buffer.kind.visible):
            self._host = backend.allocator.allocate(spec.nbytes, "host")
            ends = (self.buffer, self._host) if is_output else (self._host, self.buffer)
            self.copy = Copy(*ends, [(0, 0, spec.nbytes)]) if spec.nbytes else None
        self._view = typed_view(self._host, spec)

    def put(self, values: Array) -> None:
        if values.nbytes <= PIECE_BYTES:
            self._view[...] = values
        else:
            _copy(deque(_pieces(self._view, values)))
        self._host.flush()

    def take(self) -> "Array | Download":
        self._host.invalidate()
        return self._view.copy() if self._view.nbytes <= PIECE_BYTES else Download(self._view)


class Download:
    """A large output on its way out of a Port. A timeout pauses it."""

    def __init__(self, view: Array) -> None:
        self._array = np.empty_like(view)
        self._pieces = deque(_pieces(self._array, view))

    def take(self) -> Array:
        _copy(self._pieces)
        return self._array


class Status:
    """The words in which kernels report a condition and faults."""

    def __init__(self, backend: Backend, spec: TensorSpec, faults: tuple[tuple[str, str | None], ...]) -> None:
        self.buffer, self._faults = backend.allocator.allocate(padded(spec.nbytes), "host"), faults
        self._words = typed_view(self.buffer, spec)

    def clear(self) -> None:
        self._words.fill(0)
        self.buffer.flush()

    def condition(self) -> bool:
        self.buffer.invalidate()
        return bool(self._words[0])

    def fault(self) -> str | None:
        """The earliest, since it may have caused the others."""
        self.buffer.invalidate()
        words = self._words.tolist()
        for number, (before, after) in enumerate(self._faults):
            happened, low, high = words[1 + 3 * number : 4 + 3 * number]
            if happened:
                return before if after is None else f"{before} {high << 32 | low % 2**32} {after}"
        return None


class Slot:
    def __init__(self, backend: Backend, plan: Plan, recorder: Recorder) -> None:
        self._backend, self.recorder = backend, recorder
        self._ports: dict[tuple[str, bool], Port] = {}
        self.nbytes = 0  # of its ports
        self.status = None if plan.status is None else Status(backend, plan.status.spec, plan.faults)
        # The work that is using the slot, and its Job, unless the caller has dropped that.
        self.work: Work | None = None
        self.job: weakref.ref[Job]

    def port(self, spec: TensorSpec, is_output: bool) -> Port:
        """Made on first use, so that a tensor that is always bound as a Tensor takes no memory here."""
        port = self._ports.get((spec.name, is_output))
        if port is None:
            port = self._ports[spec.name, is_output] = Port(self._backend, spec, is_output)
            self.nbytes += spec.nbytes
        return port
