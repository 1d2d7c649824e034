"""ATTENTION."""

import math
from dataclasses import dataclass

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import type_code
from vkaccel.lowering.operators.attention.core import BoundKeys, Source, attend
from vkaccel.lowering.operators.attention.operands import by_score, diagonal_of, grouped, scale_of
from vkaccel.lowering.operators.copying import copied, with_contiguous_rows
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.targets.attention import Tile, choose_shards, choose_tile
from vkaccel.lowering.views import Box, View
from vkaccel.plan.sizes import Span, ceil_div, hint, is_static, minimum, round_up, same, span
from vkaccel.plan.specs import DType, TensorSpec


@dataclass(frozen=True)
class _KeysInOrder:
    tile: Tile
    k: View
    v: View
    bias: View | None
    mask: View | None
    diagonal: int | None
    score_type: DType
    depth: int
    shards: int

    def bound(self, rows: Box, shards: Span) -> BoundKeys:
        keys = span(self.k.shape[2]).part(shards.start * self.depth, shards.stop * self.depth)
        sources = [
            Source.of(view.part((*rows[:2], keys, span(view.shape[3]))), load)
            for view, load in ((self.k, self.tile.step), (self.v, self.tile.run))
        ]
        constants = {"CAUSAL": self.diagonal is not None, "SCORE_TYPE": type_code(self.score_type)}
        for name, view in (("BIAS", self.bias), ("MASK", self.mask)):
            sources.append(source := Source.of(view.part((*rows, keys)), 4) if view else sources[0])
            constants[f"{name}_AXES"] = 1 | 2 * bool(view.strides[4]) | 4 * any(source.pitches[2:]) if view else 0
        diagonal = (0 if self.diagonal is None else self.diagonal) + rows[2].start - keys.start
        parameters = {"keys": keys.size, "depth": self.depth, "diagonal": diagonal}
        return BoundKeys(sources, minimum(self.depth, keys.size), constants, parameters)


def lower_attention(node: Node) -> list[View]:
    planner, room = node.planner, node.planner.limits.least_range // 2
    q, k, v = (with_contiguous_rows(planner, view) for view in node.inputs[:3])
    k, v = (copied(planner, view) if view.is_static and 4 * _pitch(view) > room else view for view in (k, v))
    (_, key_heads, keys, dim), tokens = k.shape, q.shape[2]
    bias, mask = (by_score(planner, node.inputs[3 + i], i, (*q.shape[:3], keys), key_heads) for i in (0, 1))
    out, lse = _laid_out_as(planner, node.results[0], q), planner.scratch(*node.results[1])

    q = grouped(q, key_heads)
    tile = choose_tile(planner, q, k, v)
    shards = choose_shards(planner, tile, q, keys)
    depth = round_up(ceil_div(keys, shards), tile.keys)
    if k.is_static and v.is_static:  # a shard's keys must fit one binding
        depth = minimum(depth, max(4, room // max(_pitch(k), _pitch(v), 4) // 4 * 4))
    shards = ceil_div(keys, depth) if is_static(keys, depth) or not same(shards, 1) else 1
    # The graph that was spelled out rounded its scores, and divided zero by zero.
    score_type, empty = (
        (node.attribute("score_type", q.dtype), math.nan) if node.attribute("spelled_out") else (FP32, 0.0)
    )
    in_order = _KeysInOrder(tile, k, v, bias, mask, diagonal_of(node, tokens, keys), score_type, depth, shards)
    wanted_lse = grouped(lse, key_heads) if node.results[1].name in planner.needed else None
    attend(planner, tile, q, [in_order], grouped(out, key_heads), wanted_lse, scale_of(node, dim), empty)
    return [out, lse]


def _pitch(view: View) -> int:
    """The bytes from one key to the next."""
    return abs(view.strides[2]) * view.dtype.itemsize


def _laid_out_as(planner: Planner, spec: TensorSpec, q: View) -> View:
    """A model that keeps the heads of a token together in q wants them so in the result."""
    if hint(q.strides[1]) >= hint(q.strides[2]):
        return planner.scratch(*spec)
    batch, heads, tokens, width = spec.shape
    return planner.scratch(spec.name, (batch, tokens, heads, width), spec.dtype).transposed((0, 2, 1, 3))
