"""Submits recorded commands, and learns of their end by polling fences. There is no worker thread."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from time import perf_counter

from vkaccel.errors import DeviceError
from vkaccel.native.api import Handle, Structs, vk
from vkaccel.native.commands import Recording
from vkaccel.native.context import Context
from vkaccel.native.deadline import in_time, time_left
from vkaccel.native.memory import Buffer, Work

# Waking a sleeping thread takes longer than a small graph runs, so a wait starts by spinning.
SPIN_SECONDS = 200e-6
# Between sleeps of this length, Python handles signals such as Ctrl-C.
SLEEP_SECONDS = 0.05


class Batch:
    """Recordings, ready to go to the device in one submit."""

    def __init__(self, recordings: Sequence[Recording], is_upload: bool = False) -> None:
        """An upload runs on the copy engine, and the batches after it wait for it."""
        self._recordings, self._structs, self.is_upload = recordings, Structs(), is_upload
        handles = self._structs.array("VkCommandBuffer", [recording.handle for recording in recordings])
        self.info = self._structs.new("VkSubmitInfo", commandBufferCount=len(recordings), pCommandBuffers=handles)


class _Fence:
    def __init__(self, context: Context) -> None:
        self.pointer = vk.ffi.new("VkFence *", context.create(self, "Fence"))
        self.handle: Handle = self.pointer[0]
        self.handover: _Handover | None = None  # it is free whenever the fence is


class _Lease:
    """Returns a fence for reuse once no thread can be waiting on it."""

    __slots__ = ("_spares", "fence")

    def __init__(self, fence: _Fence, spares: deque[_Fence]) -> None:
        self.fence, self._spares = fence, spares

    def __del__(self) -> None:
        self._spares.append(self.fence)


class Submission:
    """Work on the queue. It holds what that work uses until the work is seen to have ended."""

    __slots__ = ("_context", "_held", "_lease")

    def __init__(self, context: Context, lease: _Lease, held: object) -> None:
        self._context, self._held = context, held
        self._lease: _Lease | None = lease

    def wait(self, timeout: float = math.inf, spin: bool = False) -> bool:
        """Whether the work has ended. A timeout of 0 polls."""
        context, lease = self._context, self._lease
        if context.failure is not None:
            context.ensure_usable()
        if lease is None:
            return True
        device, fence, poll = context.handle, lease.fence, vk.vkGetFenceStatus
        result = poll(device, fence.handle)  # 0 once signalled, positive until then, negative on failure
        if result > 0 and timeout > 0:
            start = perf_counter()
            spin_until, deadline = start + min(SPIN_SECONDS * spin, timeout), start + timeout
            while result > 0 and perf_counter() < spin_until:
                result = poll(device, fence.handle)
            while result > 0 and (left := deadline - perf_counter()) > 0:
                result = vk.vkWaitForFences(device, 1, fence.pointer, True, int(min(left, SLEEP_SECONDS) * 1e9))
        if result > 0:
            return False
        if result < 0:
            context.check(result, "running a job")
        self.release()
        return True

    @property
    def ended(self) -> bool:
        return self._lease is None

    def settle(self, timeout: float) -> bool:
        return True

    def release(self) -> None:
        self._lease = self._held = None


def _queue_of(context: Context, family: int) -> Handle:
    handle = vk.ffi.new("VkQueue *")
    vk.vkGetDeviceQueue(context.handle, family, 0, handle)
    return handle[0]


class _Handover:
    """A semaphore, with an empty submit that signals it and one that waits for it."""

    def __init__(self, context: Context) -> None:
        self._structs = structs = Structs()
        semaphore = structs.array("VkSemaphore", [context.create(self, "Semaphore")])
        stages = structs.array("VkPipelineStageFlags", [vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT])
        self.signal = structs.new("VkSubmitInfo", signalSemaphoreCount=1, pSignalSemaphores=semaphore)
        self.wait = structs.new(
            "VkSubmitInfo", waitSemaphoreCount=1, pWaitSemaphores=semaphore, pWaitDstStageMask=stages
        )


class Queue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._handle = _queue_of(context, context.adapter.queue_family)
        self._uploads = (
            None if context.adapter.upload_family is None else _queue_of(context, context.adapter.upload_family)
        )
        self._lock = threading.Lock()
        self._pending: deque[Submission] = deque()
        self._spare_fences: deque[_Fence] = deque()

    def submit(
        self, batches: Sequence[Batch], held: object, uses: Sequence[Buffer] = (), whole: Work | None = None
    ) -> Submission:
        """Submits the batches one after another, with no other thread's in between. `held` lives until they end.

        They become the last use of the Buffers in `uses`; or the `whole` does, if they are only a part of it.
        """
        context = self._context
        with self._lock:
            context.ensure_usable()
            self._forget_ended()
            fence = self._spare_fences.pop() if self._spare_fences else _Fence(context)
            if result := vk.vkResetFences(context.handle, 1, fence.pointer):
                context.check(result, "resetting a fence")
            submission = Submission(context, _Lease(fence, self._spare_fences), (batches, held))
            try:
                for count, batch in enumerate(batches, start=1):
                    signal = fence.handle if count == len(batches) else vk.ffi.NULL
                    if batch.is_upload:
                        self._upload(batch, fence)
                    elif result := vk.vkQueueSubmit(self._handle, 1, batch.info, signal):
                        context.check(result, "submitting a job")
                self._pending.append(submission)
                for buffer in uses:
                    buffer.last_use = whole or submission
            except BaseException:  # earlier batches may be running, with no fence to say when they end
                vk.vkDeviceWaitIdle(context.handle)
                fence.handover = None  # it may be left signalled
                raise
            return submission

    def _upload(self, batch: Batch, fence: _Fence) -> None:
        fence.handover = handover = fence.handover or _Handover(self._context)
        for queue, info in (
            (self._uploads, batch.info),
            (self._uploads, handover.signal),
            (self._handle, handover.wait),
        ):
            self._context.check(vk.vkQueueSubmit(queue, 1, info, vk.ffi.NULL), "submitting a job's inputs")

    def reap(self, wait: bool) -> None:
        """Lets go of what ended work holds."""
        if wait:
            self.drain(time_left())
        with self._lock:
            self._forget_ended()

    def _forget_ended(self) -> None:
        while self._pending and self._pending[0].wait(0):
            self._pending.popleft()

    def drain(self, timeout: float = math.inf) -> None:
        """Waits for the work submitted so far. A lost device has stopped too, so that is no error."""
        with self._lock:
            pending, deadline = list(self._pending), perf_counter() + timeout
        # Other threads may go on submitting meanwhile.
        for submission in pending:
            try:
                in_time(submission.wait(deadline - perf_counter()))
            except DeviceError:
                with self._lock:
                    vk.vkDeviceWaitIdle(self._context.handle)
                submission.release()
        with self._lock:
            while self._pending and self._pending[0].ended:
                self._pending.popleft()
