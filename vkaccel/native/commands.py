"""Records command buffers, with the descriptor sets that they bind."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from vkaccel.native.api import Handle, Structs, vk
from vkaccel.native.context import Context
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Pipeline, descriptor_type


class Binding(NamedTuple):
    kind: str
    buffer: Buffer
    offset: int
    nbytes: int


class Compute(NamedTuple):
    pipeline: Pipeline
    bindings: Sequence[Binding]
    workgroups: tuple[int, int, int]


class Copy(NamedTuple):
    source: Buffer
    target: Buffer
    regions: Sequence[tuple[int, int, int]]  # (source offset, target offset, bytes)


class Barrier(NamedTuple):
    """Orders earlier work of some kinds before later work of some kinds. The kinds are those of _STAGES."""

    earlier: str = "compute copy"
    later: str = "compute copy"


# For each kind of work: its stage, and the ways in which it writes and reads.
_STAGES = {
    "compute": ("COMPUTE_SHADER", ["SHADER_WRITE"], ["SHADER_READ", "UNIFORM_READ"]),
    "copy": ("TRANSFER", ["TRANSFER_WRITE"], ["TRANSFER_READ"]),
    "host": ("HOST", [], ["HOST_READ"]),
}


@cache
def _masks(kinds: str) -> tuple[int, int, int]:
    stages, writes, reads = zip(*(_STAGES[kind] for kind in kinds.split()), strict=True)
    written, read = (sum(getattr(vk, f"VK_ACCESS_{way}_BIT") for way in chain(*ways)) for ways in (writes, reads))
    return sum(getattr(vk, f"VK_PIPELINE_STAGE_{stage}_BIT") for stage in stages), written, written | read


class Timestamp(NamedTuple):
    pool: Handle
    query: int
    written: bool = True  # or only cleared


Command: TypeAlias = Compute | Copy | Barrier | Timestamp


class Recording:
    """Commands that can be submitted again and again, even while they run.

    It does not hold its Buffers, so a cached Recording pins no memory: whoever submits it must hold them.
    """

    def __init__(self, context: Context, commands: Sequence[Command], family: int | None = None) -> None:
        self._context = context
        computes = [command for command in commands if isinstance(command, Compute)]
        self._pipelines = {compute.pipeline for compute in computes}
        descriptor_sets = iter(self._descriptor_sets(computes) if computes else ())

        # With pools of its own, a Recording needs no lock to be made or destroyed.
        structs, handle = Structs(), vk.ffi.new("VkCommandBuffer *")
        family = context.adapter.queue_family if family is None else family
        pool = context.create(self, "CommandPool", queueFamilyIndex=family)
        info = structs.new("VkCommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        context.check(vk.vkAllocateCommandBuffers(context.handle, info, handle), "allocating a command buffer")
        self.handle = handle[0]

        begin = structs.new("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        context.check(vk.vkBeginCommandBuffer(self.handle, begin), "recording commands")
        for command in commands:
            if isinstance(command, Compute):
                self._compute(command, next(descriptor_sets))
            elif isinstance(command, Copy):
                self._copy(command)
            elif isinstance(command, Timestamp):
                self._timestamp(command)
            else:
                self._barrier(command)
        context.check(vk.vkEndCommandBuffer(self.handle), "recording commands")

    def _descriptor_sets(self, computes: Sequence[Compute]) -> Any:
        context, structs = self._context, Structs()
        counts = Counter(descriptor_type(binding.kind) for compute in computes for binding in compute.bindings)
        sizes = structs.array("VkDescriptorPoolSize", list(counts.items()))
        pool = context.create(
            self, "DescriptorPool", maxSets=len(computes), poolSizeCount=len(counts), pPoolSizes=sizes
        )
        layouts = structs.array("VkDescriptorSetLayout", [compute.pipeline.shader.set_layout for compute in computes])
        info = structs.new(
            "VkDescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=len(computes), pSetLayouts=layouts
        )
        sets = vk.ffi.new("VkDescriptorSet[]", len(computes))
        context.check(vk.vkAllocateDescriptorSets(context.handle, info, sets), "allocating descriptor sets")
        distinct = dict.fromkeys(binding for compute in computes for binding in compute.bindings)
        descriptors = {binding: self._descriptor(structs, binding) for binding in distinct}
        writes = [
            {"dstSet": sets[index], "dstBinding": number, "descriptorCount": 1, **descriptors[binding]}
            for index, compute in enumerate(computes)
            for number, binding in enumerate(compute.bindings)
        ]
        vk.vkUpdateDescriptorSets(
            context.handle, len(writes), structs.array("VkWriteDescriptorSet", writes), 0, vk.ffi.NULL
        )
        return sets

    def _descriptor(self, structs: Structs, binding: Binding) -> dict[str, Any]:
        buffer = binding.buffer
        span = {"buffer": buffer.block.handle, "offset": buffer.offset + binding.offset, "range": binding.nbytes}
        if binding.kind == "texels":
            view = self._context.create(self, "BufferView", format=vk.VK_FORMAT_R32G32B32A32_UINT, **span)
            target = {"pTexelBufferView": structs.array("VkBufferView", [view])}
        else:
            target = {"pBufferInfo": structs.new("VkDescriptorBufferInfo", **span)}
        return {"descriptorType": descriptor_type(binding.kind), **target}

    def _compute(self, compute: Compute, descriptor_set: Handle) -> None:
        layout, point = compute.pipeline.shader.layout, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkCmdBindPipeline(self.handle, point, compute.pipeline.handle)
        vk.vkCmdBindDescriptorSets(self.handle, point, layout, 0, 1, [descriptor_set], 0, vk.ffi.NULL)
        vk.vkCmdDispatch(self.handle, *compute.workgroups)

    def _copy(self, copy: Copy) -> None:
        source, target = copy.source, copy.target
        regions = [(source.offset + start, target.offset + to, nbytes) for start, to, nbytes in copy.regions]
        vk.vkCmdCopyBuffer(self.handle, source.block.handle, target.block.handle, len(regions), regions)

    def _timestamp(self, stamp: Timestamp) -> None:
        vk.vkCmdResetQueryPool(self.handle, stamp.pool, stamp.query, 1)
        if stamp.written:
            vk.vkCmdWriteTimestamp(self.handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, stamp.pool, stamp.query)

    def _barrier(self, barrier: Barrier) -> None:
        (before, writes, _), (after, _, accesses) = map(_masks, barrier)
        structs, none = Structs(), vk.ffi.NULL
        memory = structs.new("VkMemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
        vk.vkCmdPipelineBarrier(self.handle, before, after, 0, 1, memory, 0, none, 0, none)
