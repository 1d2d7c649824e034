"""Descriptor sets. Their writes are NumPy arrays, so that binding a hundred new Tensors is one call of the driver."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from vkaccel.native.api import Handle, Structs, number_of, vk
from vkaccel.native.context import Context
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Pipeline, descriptor_type
from vkaccel.plan.specs import Array, DType


class Binding(NamedTuple):
    kind: str
    buffer: Buffer | int  # a number leaves it open, for `DescriptorSets.bind` to fill
    offset: int
    nbytes: int  # or as many as the buffer has


class DescriptorSets:
    """They do not hold their Buffers, and so pin no memory: whoever submits commands that use them must."""

    def __init__(self, context: Context, wanted: Sequence[tuple[Pipeline, Sequence[Binding]]]) -> None:
        self.handles = _allocated(context, self, wanted)
        sets = np.frombuffer(vk.ffi.buffer(self.handles), np.uint64)
        listed = [(index, *each) for index, (_, bindings) in enumerate(wanted) for each in enumerate(bindings)]
        fixed, open_ = ([each for each in listed if isinstance(each[2].buffer, kind)] for kind in (Buffer, int))
        self._fixed, self._open = _Writes(context, sets, fixed), _Writes(context, sets, open_)
        self._numbers = np.array([binding.buffer for *_, binding in open_], np.intp)
        self._fixed.write(_extents([binding.buffer for *_, binding in fixed]))

    def bind(self, buffers: Sequence[Buffer]) -> None:
        """Fills the open bindings. Commands that use those sets must have ended, and must be recorded again."""
        self._open.write(_extents(buffers)[self._numbers])


def _extents(buffers: Sequence[Any]) -> Array:
    return np.frombuffer(b"".join([buffer.extent for buffer in buffers]), np.uint64).reshape(-1, 4)


def _allocated(context: Context, owner: object, wanted: Sequence[tuple[Pipeline, Sequence[Binding]]]) -> Any:
    structs, sets = Structs(), vk.ffi.new("VkDescriptorSet[]", len(wanted))
    if not wanted:
        return sets
    counts = Counter(binding.kind for _, bindings in wanted for binding in bindings)
    sizes = structs.array("VkDescriptorPoolSize", [(descriptor_type(kind), count) for kind, count in counts.items()])
    pool = context.create(owner, "DescriptorPool", maxSets=len(wanted), poolSizeCount=len(counts), pPoolSizes=sizes)
    layouts = structs.array("VkDescriptorSetLayout", [pipeline.shader.set_layout for pipeline, _ in wanted])
    info = structs.new(
        "VkDescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=len(wanted), pSetLayouts=layouts
    )
    context.check(vk.vkAllocateDescriptorSets(context.handle, info, sets), "allocating descriptor sets")
    return sets


@cache
def _write_layout() -> DType:
    """VkWriteDescriptorSet, with each field as an unsigned integer."""
    struct = vk.ffi.typeof("VkWriteDescriptorSet")
    fields: Any = {name: (f"u{vk.ffi.sizeof(field.type)}", field.offset) for name, field in struct.fields}
    layout: DType = np.dtype(fields)
    return layout


class _View:
    def __init__(self, context: Context, buffer: int, offset: int, nbytes: int) -> None:
        span = {"buffer": vk.ffi.cast("VkBuffer", buffer), "offset": offset, "range": nbytes}
        handle: Handle = context.create(self, "BufferView", format=vk.VK_FORMAT_R32G32B32A32_UINT, **span)
        self.number = number_of(handle)


class _Writes:
    def __init__(self, context: Context, sets: Array, listed: Sequence[tuple[int, int, Binding]]) -> None:
        self._context, count = context, len(listed)
        rows = [(index, number, descriptor_type(x.kind), x.offset, x.nbytes) for index, number, x in listed]
        indices, numbers, types, self._offsets, self._lengths = np.array(rows, np.uint64).reshape(count, 5).T
        self._texels = np.flatnonzero(types == descriptor_type("texels"))
        self._views: dict[tuple[int, ...], _View] = {}
        self._infos = np.zeros((count, 3), np.uint64)  # each a VkDescriptorBufferInfo
        self._view_handles = np.zeros(count, np.uint64)

        self._writes = writes = np.zeros(count, _write_layout())
        writes["sType"], writes["descriptorCount"] = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, 1
        writes["dstSet"], writes["dstBinding"], writes["descriptorType"] = sets[indices], numbers, types
        for field, array in (("pBufferInfo", self._infos), ("pTexelBufferView", self._view_handles)):
            writes[field] = array.ctypes.data + array.strides[0] * np.arange(count)
        self._pointer = vk.ffi.cast("VkWriteDescriptorSet *", writes.ctypes.data)

    def write(self, extents: Array) -> None:
        """`extents` has a `Buffer.extent` for each binding."""
        serial_numbers, handles, offsets, lengths = extents.T
        self._infos[:, 0] = handles
        np.add(offsets, self._offsets, out=self._infos[:, 1])
        np.minimum(lengths - self._offsets, self._lengths, out=self._infos[:, 2])
        if self._texels.size:
            keys = list(map(tuple, np.column_stack([serial_numbers, self._infos])[self._texels].tolist()))
            views = {key: self._views.get(key) or _View(self._context, *key[1:]) for key in dict.fromkeys(keys)}
            self._views, self._view_handles[self._texels] = views, [views[key].number for key in keys]
        if len(self._writes):
            vk.vkUpdateDescriptorSets(self._context.handle, len(self._writes), self._pointer, 0, vk.ffi.NULL)
