"""Records command buffers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from vkaccel.native.api import Handle, Structs, vk
from vkaccel.native.context import Context
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Pipeline


class Compute(NamedTuple):
    pipeline: Pipeline
    descriptor_set: Handle  # a pointer to it
    workgroups: tuple[int, int, int]


class IndirectCompute(NamedTuple):
    """Its workgroup counts are three words of a Buffer, which each run may set anew."""

    pipeline: Pipeline
    descriptor_set: Handle
    buffer: Buffer
    offset: int


class Copy(NamedTuple):
    source: Buffer
    target: Buffer
    regions: Sequence[tuple[int, int, int]]  # (source offset, target offset, bytes)


class Barrier(NamedTuple):
    """Orders earlier work of some kinds before later work of some kinds. The kinds are those of _STAGES."""

    earlier: str = "compute copy"
    later: str = "compute copy"


class Timestamp(NamedTuple):
    pool: Handle
    query: int
    written: bool = True  # or only cleared


Command: TypeAlias = Compute | IndirectCompute | Copy | Barrier | Timestamp
_Call: TypeAlias = tuple[Callable[..., object], tuple[Any, ...]]

# For each kind of work: its stage, and the ways in which it writes and reads.
_STAGES = {
    "compute": ("COMPUTE_SHADER", ["SHADER_WRITE"], ["SHADER_READ", "UNIFORM_READ"]),
    "indirect": ("DRAW_INDIRECT", [], ["INDIRECT_COMMAND_READ"]),
    "copy": ("TRANSFER", ["TRANSFER_WRITE"], ["TRANSFER_READ"]),
    "host": ("HOST", [], ["HOST_READ"]),
}
_LASTING = Structs()  # the few that all recordings share


def _masks(kinds: str) -> tuple[int, int, int]:
    stages, writes, reads = zip(*(_STAGES[kind] for kind in kinds.split()), strict=True)
    written, read = (sum(getattr(vk, f"VK_ACCESS_{way}_BIT") for way in chain(*ways)) for ways in (writes, reads))
    return sum(getattr(vk, f"VK_PIPELINE_STAGE_{stage}_BIT") for stage in stages), written, written | read


@cache
def _barrier_arguments(barrier: Barrier) -> tuple[Any, ...]:
    (before, writes, _), (after, _, accesses) = map(_masks, barrier)
    memory = _LASTING.new("VkMemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
    return before, after, 0, 1, memory, 0, vk.ffi.NULL, 0, vk.ffi.NULL


@cache
def _begin_info() -> Any:
    return _LASTING.new("VkCommandBufferBeginInfo")


class Recording:
    """A command buffer that can be submitted again once it has ended.

    It does not hold its Buffers or its descriptor sets: whoever submits it must.
    """

    def __init__(self, context: Context, commands: Sequence[Command] | None = None, family: int | None = None) -> None:
        """With no `commands`, it waits for `prepare` and `record`."""
        # With a pool of its own, a Recording needs no lock to be made or destroyed.
        self._context, structs, handle = context, Structs(), vk.ffi.new("VkCommandBuffer *")
        family = context.adapter.queue_family if family is None else family
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool = context.create(self, "CommandPool", flags=resettable, queueFamilyIndex=family)
        info = structs.new("VkCommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        context.check(vk.vkAllocateCommandBuffers(context.handle, info, handle), "allocating a command buffer")
        self.handle = handle[0]
        if commands is not None:
            self.prepare(commands)
            self.record()

    def prepare(self, commands: Sequence[Command]) -> None:
        """Spells the commands out as calls, so that recording them again costs little more than the driver's share."""
        self._pipelines = {command.pipeline for command in commands if isinstance(command, Compute | IndirectCompute)}
        self._calls = list(_calls(self.handle, commands))

    def record(self) -> None:
        if result := vk.vkBeginCommandBuffer(self.handle, _begin_info()):
            self._context.check(result, "recording commands")
        for function, arguments in self._calls:
            function(*arguments)
        if result := vk.vkEndCommandBuffer(self.handle):
            self._context.check(result, "recording commands")


def _calls(handle: Handle, commands: Sequence[Command]) -> Iterator[_Call]:
    point, bound = vk.VK_PIPELINE_BIND_POINT_COMPUTE, None
    for command in commands:
        if isinstance(command, Compute | IndirectCompute):
            if command.pipeline is not bound:
                yield vk.vkCmdBindPipeline, (handle, point, (bound := command.pipeline).handle)
            layout = command.pipeline.shader.layout
            yield vk.vkCmdBindDescriptorSets, (handle, point, layout, 0, 1, command.descriptor_set, 0, vk.ffi.NULL)
        match command:
            case Barrier():
                yield vk.vkCmdPipelineBarrier, (handle, *_barrier_arguments(command))
            case Compute(workgroups=workgroups):
                yield vk.vkCmdDispatch, (handle, *workgroups)
            case IndirectCompute(buffer=buffer, offset=offset):
                yield vk.vkCmdDispatchIndirect, (handle, buffer.block.handle, buffer.offset + offset)
            case Copy(source, target, regions):
                placed = [(source.offset + start, target.offset + to, nbytes) for start, to, nbytes in regions]
                yield vk.vkCmdCopyBuffer, (handle, source.block.handle, target.block.handle, len(placed), placed)
            case Timestamp(pool, query, written):
                yield vk.vkCmdResetQueryPool, (handle, pool, query, 1)
                if written:
                    yield vk.vkCmdWriteTimestamp, (handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, query)
