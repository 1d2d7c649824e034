"""PAGED_ATTENTION. Lengths and blocks are known only to the kernel, so a plan serves any that fit its table."""

from dataclasses import dataclass

from vkaccel.lowering.attention.core import Served, Source, attend
from vkaccel.lowering.attention.operands import grouped, scale_of
from vkaccel.lowering.attention.tiling import Tile, choose_shards, choose_tile
from vkaccel.lowering.copying import dense, reshaped, with_contiguous_rows
from vkaccel.lowering.launch import divisor
from vkaccel.lowering.plan import Window, ceil_div
from vkaccel.lowering.planner import Node
from vkaccel.lowering.views import Box, View


@dataclass(frozen=True)
class _KeysInBlocks:
    """Those that lie in some slots of the cache: as many as one binding can cover."""

    tile: Tile
    k: View  # [1, key heads, slots, dim]
    v: View
    table: View
    lengths: View
    block: int
    slots: range
    shards: int
    status: Window
    faults: tuple[int, int]

    def served(self, rows: Box, shards: range) -> Served:
        batch, heads = rows[:2]
        sources = [
            Source.of(view.part((range(1), heads, self.slots, range(view.shape[3]))), load)
            for view, load in ((self.k, self.tile.step), (self.v, self.tile.run))
        ]
        sources += [Source.of(view.along(0, batch), 1) for view in (self.table, self.lengths.with_axis(1))]
        capacity = self.table.shape[1] * self.block
        constants = {"PAGED": 1, "WHOLE_QUADS": self.block % 4 == 0, "WINDOWED": len(self.slots) < self.k.shape[2]}
        parameters = {
            "keys": capacity,
            "first_shard": shards.start,
            "shards": self.shards,
            "block": divisor(self.block),
            "blocks": self.k.shape[2] // self.block,
            "first_served": self.slots.start,
            "served": len(self.slots),
            "faults": self.faults,
        }
        return Served(sources, ceil_div(capacity, self.shards), constants, parameters, self.status)


def lower_paged_attention(node: Node) -> View:
    planner, target = node.planner, node.target()
    q, table = (with_contiguous_rows(planner, node.inputs[i]) for i in (0, 3))
    blocks, block, key_heads, dim = node.inputs[1].shape
    k, v = (
        reshaped(planner, dense(planner, cache), (1, blocks * block, *cache.shape[2:])).transposed((0, 2, 1, 3))
        for cache in node.inputs[1:3]
    )
    names, capacity = node.operator.inputs, table.shape[1] * block
    faults = (
        planner.fault("length", f"in {names[4]!r} is out of range; it must be from 0 to {capacity}"),
        planner.fault("entry", f"in {names[3]!r} is out of range; one that is in use must be from 0 to {blocks - 1}"),
    )

    q = grouped(q.with_axis(2), key_heads)
    tile = choose_tile(planner, q, k, v)
    shards, status = choose_shards(planner, tile, q, capacity), planner.window(planner.status, written=True)
    slot_bytes = key_heads * max(cache.shape[3] * cache.dtype.itemsize for cache in (k, v))
    slots = range(blocks * block)
    most = max(1, (planner.limits.least_range - 2 * planner.limits.offset_alignment) // slot_bytes)
    parts = [
        _KeysInBlocks(tile, k, v, table, node.inputs[4], block, slots[first : first + most], shards, status, faults)
        for first in slots[::most]
    ]
    attend(planner, tile, q, parts, grouped(target.with_axis(2), key_heads), None, scale_of(node, dim))
    return target
