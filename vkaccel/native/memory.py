"""Device memory: large blocks, each one VkBuffer, and the Buffers cut from them."""

import bisect
import itertools
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from vkaccel.errors import OutOfMemoryError
from vkaccel.native import memory_types
from vkaccel.native.api import Handle, Structs, number_of, vk
from vkaccel.native.context import Context, when_collected
from vkaccel.native.deadline import in_time, time_left
from vkaccel.plan.sizes import round_up
from vkaccel.plan.specs import Array

BLOCK_BYTES = 64 * 2**20
# The most that Vulkan lets a device ask of a binding's offset or of a flushed range.
ALIGNMENT = 256

_serial_numbers = itertools.count()
_EXTENT = struct.Struct("=4Q")


def _new_buffer(context: Context, owner: object, nbytes: int) -> tuple[Handle, int, int]:
    """A VkBuffer, with the size and the types of memory that it needs."""
    usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_STORAGE_TEXEL_BUFFER_BIT
    usage |= (
        vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
        | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
    )
    structs, families = Structs(), context.adapter.families
    sharing = {"queueFamilyIndexCount": len(families), "pQueueFamilyIndices": structs.array("uint32_t", families)}
    mode = vk.VK_SHARING_MODE_CONCURRENT if len(families) > 1 else vk.VK_SHARING_MODE_EXCLUSIVE
    handle = context.create(owner, "Buffer", size=nbytes, usage=usage, sharingMode=mode, **sharing)
    needs = vk.ffi.new("VkMemoryRequirements *")
    vk.vkGetBufferMemoryRequirements(context.handle, handle, needs)
    return handle, needs.size, needs.memoryTypeBits


class Block:
    def __init__(self, context: Context, kind: memory_types.MemoryType, nbytes: int) -> None:
        self.context, self.kind, self.nbytes = context, kind, nbytes
        self.serial_number = next(_serial_numbers)  # unlike a handle, never used again
        self._gaps = [(0, nbytes)]  # (start, end), in order

        self.handle, needed, _ = _new_buffer(context, self, nbytes)
        self.handle_number = number_of(self.handle)
        structs, memory = Structs(), vk.ffi.new("VkDeviceMemory *")
        info = structs.new("VkMemoryAllocateInfo", allocationSize=needed, memoryTypeIndex=kind.number)
        context.check(vk.vkAllocateMemory(context.handle, info, vk.ffi.NULL, memory), f"allocating {nbytes:,} bytes")
        self.memory = context.adopt(self, "DeviceMemory", memory[0])
        context.check(vk.vkBindBufferMemory(context.handle, self.handle, self.memory, 0), "binding memory")
        pointer = vk.ffi.new("void **")
        if kind.visible:
            context.check(vk.vkMapMemory(context.handle, self.memory, 0, needed, 0, pointer), "mapping memory")
        self.address = int(vk.ffi.cast("uintptr_t", pointer[0]))

    @property
    def empty(self) -> bool:
        return self._gaps == [(0, self.nbytes)]

    def take(self, nbytes: int) -> int | None:
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, end)] if end - start > nbytes else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


class Work(Protocol):
    def wait(self, timeout: float = ..., spin: bool = ...) -> bool:
        """Whether the work has ended."""

    def settle(self, timeout: float) -> bool:
        """Whether all of the work is on the queue."""


class Buffer:
    def __init__(self, block: Block, offset: int, nbytes: int) -> None:
        self.block, self.offset, self.nbytes, self.kind = block, offset, nbytes, block.kind
        # Commands recorded for one Buffer serve any other with the same extent.
        self.extent = _EXTENT.pack(block.serial_number, block.handle_number, offset, nbytes)
        self.last_use: Work | None = None

    def settle(self) -> None:
        """Waits until what is submitted next will come after all earlier uses."""
        if self.last_use is not None:
            in_time(self.last_use.settle(time_left()))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.nbytes,),
            "typestr": "|u1",
            "data": (self.block.address + self.offset, False),
        }

    def mapped(self) -> Array:
        """The bytes of a host-visible Buffer. The array keeps the Buffer alive."""
        assert self.kind.visible
        return np.asarray(self)

    def flush(self) -> None:
        """Shows the host's writes to the device."""
        if self.kind.visible and not self.kind.coherent:
            self._synchronize(vk.vkFlushMappedMemoryRanges)

    def invalidate(self) -> None:
        """Shows the device's writes to the host."""
        if self.kind.visible and not self.kind.coherent:
            self._synchronize(vk.vkInvalidateMappedMemoryRanges)

    def _synchronize(self, function: Any) -> None:
        structs, context = Structs(), self.block.context
        span = structs.new("VkMappedMemoryRange", memory=self.block.memory, offset=self.offset, size=self.nbytes)
        context.check(function(context.handle, 1, span), "synchronizing mapped memory")


def _first_fit(blocks: list[Block], nbytes: int) -> Buffer | None:
    for block in blocks:
        if (offset := block.take(nbytes)) is not None:
            return Buffer(block, offset, nbytes)
    return None


class Allocator:
    def __init__(self, context: Context, reap: Callable[[bool], None]) -> None:
        """`reap` lets go of the memory that ended work holds, after waiting for all work if it is given True."""
        self._context, self._reap = context, reap
        # A type that one buffer may use serves all buffers of the same usage.
        allowed_bits = _new_buffer(context, Structs(), ALIGNMENT)[2]
        self.domains = memory_types.choose_domains(memory_types.memory_types(context, allowed_bits))
        self._blocks: dict[memory_types.MemoryType, list[Block]] = {kind: [] for kind in self.domains.values()}
        self._lock = threading.Lock()
        self._returned: deque[tuple[Block, int, int]] = deque()

    def allocate(self, nbytes: int, domain: str) -> Buffer:
        self._context.ensure_usable()
        kind, nbytes = self.domains[domain], round_up(max(nbytes, 1), ALIGNMENT)
        if nbytes > (most := min(self._context.adapter.limits.max_allocation, kind.heap_bytes)):
            raise OutOfMemoryError(
                f"cannot allocate {nbytes:,} bytes of {domain} memory; the limit is {most:,} at once"
            )
        usual = round_up(min(BLOCK_BYTES, kind.heap_bytes // 8), ALIGNMENT)
        if (buffer := self._cut(kind, nbytes, 0)) is None:
            self._reap(False)
            try:
                buffer = self._cut(kind, nbytes, nbytes if nbytes > usual // 2 else usual)
            except OutOfMemoryError:
                self._reap(True)
                self._drop_empty_blocks()
                buffer = self._cut(kind, nbytes, nbytes)
        assert buffer is not None
        when_collected(buffer, self._release, buffer.block, buffer.offset, buffer.offset + nbytes)
        return buffer

    def _cut(self, kind: memory_types.MemoryType, nbytes: int, new_block_bytes: int) -> Buffer | None:
        """From a block that has room, or else from a new one, unless its size is 0."""
        with self._lock:
            self._take_back()
            buffer = _first_fit(self._blocks[kind], nbytes)
            if buffer is None and new_block_bytes:
                self._blocks[kind].append(Block(self._context, kind, new_block_bytes))
                buffer = _first_fit(self._blocks[kind][-1:], nbytes)
            return buffer

    def _drop_empty_blocks(self) -> None:
        with self._lock:
            self._take_back()
            for blocks in self._blocks.values():
                blocks[:] = [block for block in blocks if not block.empty]

    def _release(self, block: Block, start: int, end: int) -> None:
        # The garbage collector calls this from anywhere, even from inside `allocate`, so it cannot wait for the lock.
        self._returned.append((block, start, end))
        if self._lock.acquire(blocking=False):
            try:
                self._take_back()
            finally:
                self._lock.release()

    def _take_back(self) -> None:
        while self._returned:
            block, start, end = self._returned.popleft()
            block.give_back(start, end)
            blocks = self._blocks[block.kind]
            # One empty block stays, so that making and dropping a Tensor in a loop does not call the driver.
            if block.empty and (block.nbytes > BLOCK_BYTES or sum(other.empty for other in blocks) > 1):
                blocks.remove(block)
