"""Moves bytes between the host and a Buffer: directly where it is mapped, else through bounded staging."""

from collections.abc import Iterator, Sequence

import numpy as np

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.native.commands import Barrier, Copy, Recording
from vkaccel.native.context import Context
from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Allocator, Buffer
from vkaccel.native.queue import Batch, Queue

STAGING_BYTES = 16 * 2**20


def typed_view(buffer: Buffer, like: Array | TensorSpec) -> Array:
    return buffer.mapped()[: like.nbytes].view(like.dtype).reshape(like.shape)


def current_view(buffer: Buffer, like: Array | TensorSpec) -> Array:
    """A mapped Buffer's values, once the jobs that use it have ended."""
    buffer.block.context.ensure_usable()
    if buffer.last_use is not None:
        in_time(buffer.last_use.wait(time_left()))
    buffer.invalidate()
    return typed_view(buffer, like)


class Transfers:
    def __init__(self, context: Context, allocator: Allocator, queue: Queue) -> None:
        self._context, self._allocator, self._queue = context, allocator, queue

    def upload(self, buffer: Buffer, values: Array) -> None:
        if buffer.kind.visible:
            np.copyto(current_view(buffer, values), values)
            buffer.flush()
        else:
            self.scatter(buffer, values, [(0, values.nbytes)])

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
