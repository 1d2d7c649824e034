"""Times dispatches on the device, with timestamp queries."""

from collections.abc import Hashable, Sequence

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.native.api import vk
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Barrier, Command, Recording, Timestamp
from vkaccel.native.queue import Batch


class Stopwatch:
    def __init__(self, backend: Backend, keys: Sequence[Hashable]) -> None:
        self._context = context = backend.context
        if not context.adapter.tick_bits:
            raise UnsupportedError("the device has no timestamps, so it cannot be profiled")
        self._queries, self._count = {key: 2 * number for number, key in enumerate(keys)}, max(1, 2 * len(keys))
        self._pool = context.create(self, "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=self._count)
        clearing = Recording(context, [Timestamp(self._pool, query, written=False) for query in range(self._count)])
        backend.queue.submit([Batch([clearing])], held=self).wait()

    def timing(self, key: Hashable, compute: Command) -> list[Command]:
        """The barrier keeps dispatches from overlapping, so that each time is one's own."""
        query = self._queries[key]
        return [Barrier(), Timestamp(self._pool, query), compute, Timestamp(self._pool, query + 1)]

    def seconds(self) -> list[float]:
        """For each key, the last time that it ran; 0 if it has not."""
        adapter, results = self._context.adapter, np.zeros((self._count, 2), np.uint64)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WITH_AVAILABILITY_BIT
        into = results.nbytes, vk.ffi.from_buffer(results), results.strides[0]
        result = vk.vkGetQueryPoolResults(self._context.handle, self._pool, 0, self._count, *into, flags)
        self._context.check(result, "reading timestamps")
        ticks, available = results.T.tolist()
        spans = ((ticks[query + 1] - ticks[query]) * bool(available[query + 1]) for query in self._queries.values())
        return [span % 2**adapter.tick_bits * adapter.tick_seconds for span in spans]
