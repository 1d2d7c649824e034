"""Which of a device's memory types serves each memory domain."""

from collections.abc import Sequence
from typing import NamedTuple

from vkaccel.native.api import Structs, vk
from vkaccel.native.context import Context


class MemoryType(NamedTuple):
    number: int
    heap_bytes: int
    local: bool
    visible: bool
    coherent: bool
    cached: bool  # the host reads uncached memory tens of times more slowly


def memory_types(context: Context, allowed_bits: int) -> list[MemoryType]:
    structs = Structs()
    table = structs.new("VkPhysicalDeviceMemoryProperties")
    vk.vkGetPhysicalDeviceMemoryProperties(context.adapter.handle, table)
    # The four lowest flags are MemoryType's. Higher ones mark memory for special uses.
    return [
        MemoryType(
            number, table.memoryHeaps[entry.heapIndex].size, *(bool(entry.propertyFlags >> bit & 1) for bit in range(4))
        )
        for number, entry in enumerate(table.memoryTypes[0 : table.memoryTypeCount])
        if allowed_bits >> number & 1 and entry.propertyFlags < 16
    ]


def choose_domains(types: Sequence[MemoryType]) -> dict[str, MemoryType]:
    """Where memory is unified, "device" is memory that the host reads and writes at full speed."""
    local = [kind for kind in types if kind.local] or types
    domains = {"device": max(local, key=lambda kind: (kind.heap_bytes, kind.cached, not kind.visible, kind.coherent))}
    if shared := [kind for kind in local if kind.visible]:
        domains["shared"] = max(shared, key=lambda kind: (kind.cached, kind.coherent, kind.heap_bytes))
    visible = [kind for kind in types if kind.visible]
    domains["host"] = max(visible, key=lambda kind: (kind.cached, not kind.local, kind.coherent))
    return domains
