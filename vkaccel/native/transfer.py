"""Moves bytes between the host and a Buffer: directly where it is mapped, else through bounded staging."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vkaccel.native.commands import Barrier, Copy, Recording
from vkaccel.native.context import Context
from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Allocator, Buffer
from vkaccel.native.queue import Batch, Queue
from vkaccel.plan.specs import Array, TensorSpec

STAGING_BYTES = 16 * 2**20


def in_pieces(array: Array, most_bytes: int) -> Iterator[Array]:
    """Views that list the array's elements in order."""
    if array.nbytes <= most_bytes:
        yield array
    elif rows := most_bytes * len(array) // array.nbytes:
        yield from (array[first : first + rows] for first in range(0, len(array), rows))
    else:
        for row in array:
            yield from in_pieces(row, most_bytes)


def typed_view(buffer: Buffer, like: Array | TensorSpec, offset: int = 0) -> Array:
    return buffer.mapped()[offset : offset + like.nbytes].view(like.dtype).reshape(like.shape)


def current_view(buffer: Buffer, like: Array | TensorSpec, offset: int = 0) -> Array:
    """A mapped Buffer's values, once the jobs that use it have ended."""
    buffer.block.context.ensure_usable()
    if buffer.last_use is not None:
        in_time(buffer.last_use.wait(time_left()))
    buffer.invalidate()
    return typed_view(buffer, like, offset)


class Transfers:
    def __init__(self, context: Context, allocator: Allocator, queue: Queue) -> None:
        self._context, self._allocator, self._queue = context, allocator, queue

    def filled(self, nbytes: int, pieces: Iterable[Array]) -> Buffer:
        """A new Buffer of the device's that holds the pieces' elements, end to end."""
        buffer, offset = self._allocator.allocate(nbytes, "device"), 0
        for piece in pieces:
            self.upload(buffer, piece, offset)
            offset += piece.nbytes
        return buffer

    def upload(self, buffer: Buffer, values: Array, offset: int = 0) -> None:
        if buffer.kind.visible:
            np.copyto(current_view(buffer, values, offset), values)
            buffer.flush()
            return
        for piece in in_pieces(values, STAGING_BYTES):
            self.scatter(buffer, piece, [(offset, piece.nbytes)])
            offset += piece.nbytes

    def scatter(self, buffer: Buffer, values: Array, spans: Sequence[tuple[int, int]]) -> None:
        """Deals the bytes of `values` out to (offset, length) spans of a Buffer that is not mapped."""
        buffer.settle()
        data, done = np.ascontiguousarray(values).reshape(-1).view(np.uint8), 0
        for regions in _in_loads(spans):
            nbytes = regions[-1][0] + regions[-1][2]
            staging = self._allocator.allocate(nbytes, "host")
            self.upload(staging, data[done : done + nbytes])
            self._run(Copy(staging, buffer, regions))
            done += nbytes

    def download(self, buffer: Buffer, spec: TensorSpec) -> Array:
        if buffer.kind.cached or buffer.kind == self._allocator.domains["host"]:
            return current_view(buffer, spec).copy()
        buffer.settle()
        data = np.empty(spec.nbytes, np.uint8)
        for start in range(0, spec.nbytes, STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            staging = self._allocator.allocate(part.size, "host")
            self._run(Copy(buffer, staging, [(start, 0, part.size)]))
            staging.invalidate()
            part[:] = typed_view(staging, part)
        return data.view(spec.dtype).reshape(spec.shape)

    def _run(self, copy: Copy) -> None:
        recording = Recording(self._context, [Barrier(), copy, Barrier(later="compute copy host")])
        in_time(self._queue.submit([Batch([recording])], held=copy).wait(time_left(), spin=True))


def _in_loads(spans: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, int, int]]]:
    """Copy regions, in groups that each fill the staging buffer at most once."""
    regions: list[tuple[int, int, int]] = []
    used = 0
    for offset, length in spans:
        while length:
            taken = min(length, STAGING_BYTES - used)
            regions.append((used, offset, taken))
            offset, length, used = offset + taken, length - taken, used + taken
            if used == STAGING_BYTES:
                yield regions
                regions, used = [], 0
    if regions:
        yield regions
