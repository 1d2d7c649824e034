"""The memory through which NumPy arrays pass to and from a job."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from vkaccel.errors import OutOfMemoryError
from vkaccel.native.commands import Copy
from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Allocator
from vkaccel.native.transfer import in_pieces
from vkaccel.plan.plan import padded
from vkaccel.plan.specs import Array, DType, Shape

# The host copies about this much between looks at the deadline.
PIECE_BYTES = 2**22
# An array that has outgrown its Port gets room to grow by this factor again.
_GROWTH = 1.5


def _pieces(target: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    return zip(in_pieces(target, PIECE_BYTES), in_pieces(source, PIECE_BYTES), strict=True)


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

    def __init__(self, allocator: Allocator, dtype: DType, is_output: bool) -> None:
        self._allocator, self._dtype, self._is_output = allocator, dtype, is_output
        self.shape: Shape | None = None
        self.capacity = -1  # in bytes

    def resize(self, shape: Shape) -> None:
        nbytes = math.prod(shape) * self._dtype.itemsize
        if nbytes > self.capacity:
            roomy = int(_GROWTH * nbytes) if self.capacity > 0 else nbytes
            try:
                self._allocate(roomy)
            except OutOfMemoryError:
                if roomy == nbytes:
                    raise
                self._allocate(nbytes)
        ends = (self.buffer, self._host) if self._is_output else (self._host, self.buffer)
        self.copy = Copy(*ends, [(0, 0, nbytes)]) if nbytes and self._host is not self.buffer else None
        self.view: Array = np.ndarray(shape, self._dtype, self._bytes.data)
        self.shape = shape

    def _allocate(self, nbytes: int) -> None:
        buffer = host = self._allocator.allocate(padded(nbytes), "device")
        if not (buffer.kind.cached if self._is_output else buffer.kind.visible):
            host = self._allocator.allocate(nbytes, "host")
        self.buffer, self._host, self._bytes, self.capacity = buffer, host, host.mapped(), nbytes

    def put(self, values: Array) -> None:
        if values.shape != self.shape:
            self.resize(values.shape)
        if values.nbytes <= PIECE_BYTES:
            self.view[...] = values
        else:
            _copy(deque(_pieces(self.view, values)))
        self._host.flush()

    def take(self) -> "Array | Download":
        self._host.invalidate()
        return self.view.copy() if self.view.nbytes <= PIECE_BYTES else Download(self.view)


class Download:
    """A large output on its way out of a Port. A timeout pauses it."""

    def __init__(self, view: Array) -> None:
        self._array = np.empty_like(view)
        self._pieces = deque(_pieces(self._array, view))

    def take(self) -> Array:
        _copy(self._pieces)
        return self._array
