"""The parts of one open device, put together."""

import os
import weakref
from collections.abc import Hashable

from vkaccel.native.adapters import Adapter
from vkaccel.native.context import Context, in_process
from vkaccel.native.memory import Allocator, Buffer
from vkaccel.native.pipelines import Pipelines
from vkaccel.native.queue import Queue
from vkaccel.native.transfer import Transfers


class Backend:
    def __init__(self, adapter: Adapter) -> None:
        self.context = Context(adapter)
        self.queue = Queue(self.context)
        self.allocator = Allocator(self.context, self.queue.reap)
        self.pipelines = Pipelines(self.context)
        self.transfers = Transfers(self.context, self.allocator, self.queue)
        self.constants = weakref.WeakValueDictionary[Hashable, Buffer]()  # those that several Programs may use
        # This holds the queue, and so all that is in flight, until it has ended. It runs at exit too.
        weakref.finalize(self, in_process, os.getpid(), self.queue.drain)
