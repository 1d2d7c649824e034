"""PAGED_ATTENTION. Lengths and blocks are known only to the kernel, so a plan serves any that fit its table."""

from dataclasses import dataclass

from vkaccel.lowering.launch import divisor
from vkaccel.lowering.operators.attention.core import BoundKeys, Source, attend
from vkaccel.lowering.operators.attention.operands import grouped, scale_of
from vkaccel.lowering.operators.copying import dense, reshaped, with_contiguous_rows
from vkaccel.lowering.planner import Node
from vkaccel.lowering.targets.attention import Tile, choose_shards, choose_tile
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Window
from vkaccel.plan.sizes import Span, ceil_div, span


@dataclass(frozen=True)
class _KeysInBlocks:
    """Those that lie in some slots of the cache: as many as one binding can cover."""

    tile: Tile
    k: View  # [1, key heads, slots, dim]
    v: View
    table: View
    lengths: View
    block: int
    slots: Span
    shards: int
    status: Window
    faults: tuple[int, int]

    def bound(self, rows: Box, shards: Span) -> BoundKeys:
        batch, heads = rows[:2]
        sources = [
            Source.of(view.part((span(1), heads, self.slots, span(view.shape[3]))), load)
            for view, load in ((self.k, self.tile.step), (self.v, self.tile.run))
        ]
        sources += [Source.of(view.along(0, batch), 1) for view in (self.table, self.lengths.with_axis(1))]
        capacity = self.table.shape[1] * self.block
        constants = {"PAGED": 1, "WHOLE_QUADS": self.block % 4 == 0, "WINDOWED": self.slots.size < self.k.shape[2]}
        parameters = {
            "keys": capacity,
            "first_shard": shards.start,
            "shards": self.shards,
            "block": divisor(self.block),
            "blocks": self.k.shape[2] // self.block,
            "first_covered": self.slots.start,
            "covered": self.slots.size,
            "faults": self.faults,
        }
        return BoundKeys(sources, ceil_div(capacity, self.shards), constants, parameters, self.status)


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
        planner.fault("length ", None, f" in {names[4]!r} is out of range; it must be from 0 to {capacity}"),
        planner.fault(
            "entry ", None, f" in {names[3]!r} is out of range; one that is in use must be from 0 to {blocks - 1}"
        ),
    )

    q = grouped(q.with_axis(2), key_heads)
    tile = choose_tile(planner, q, k, v)
    shards, status = choose_shards(planner, tile, q, capacity), planner.window(planner.status, written=True)
    slot_bytes = key_heads * max(cache.shape[3] * cache.dtype.itemsize for cache in (k, v))
    slots = span(blocks * block)
    most = max(1, (planner.limits.least_range - 2 * planner.limits.offset_alignment) // slot_bytes)
    parts = [
        _KeysInBlocks(tile, k, v, table, node.inputs[4], block, part, shards, status, faults)
        for part in slots.pieces(most)
    ]
    attend(planner, tile, q, parts, grouped(target.with_axis(2), key_heads), None, scale_of(node, dim))
    return target
