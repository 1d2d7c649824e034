"""Runs attention.comp on keys of either kind, and merges its shards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import number
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.operators.attention.merge import merge
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.targets.attention import Tile
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch, Window
from vkaccel.plan.sizes import Span, ceil_div, same, span

_STATISTICS_BINDING, _STATUS_BINDING = 10, 11


class Source(NamedTuple):
    reach: View
    pitches: Sequence[int]  # along batch, key head, token or key, member, and shard
    load: int  # the elements that the kernel takes at once

    @staticmethod
    def of(view: View, load: int) -> "Source":
        """For a view with as many of those axes as it needs, and then one more."""
        return Source(view, view.pitches[:-1], load)

    def operand(self, axes: Sequence[int] = ()) -> Operand:
        return Operand(self.reach.transposed(axes), self.reach, [self.load, *self.pitches])


class BoundKeys(NamedTuple):
    """The keys of one dispatch."""

    sources: Sequence[Source]  # k, v, and then the bias and the mask, or the table and the lengths
    depth: int  # the most keys in a shard
    constants: dict[str, int]
    parameters: dict[str, Any]
    status: Window | None = None


class Keys(Protocol):
    @property
    def shards(self) -> int: ...

    def bound(self, rows: Box, shards: Span) -> BoundKeys: ...


def attend(
    planner: Planner,
    tile: Tile,
    q: View,
    parts: Sequence[Keys],
    out: View,
    lse: View | None,
    scale: float,
    empty: float = 0.0,
) -> None:
    """All views are grouped. `empty` fills a row that has no keys."""
    shards, name = sum(keys.shards for keys in parts), out.storage.spec.name
    emit = partial(_emit, planner, tile, q, scale, out.dtype == FP32)
    if same(shards, 1):
        emit(parts[0], out.with_axis(4), lse and lse.with_axis(4).with_axis(5), empty)
        return
    results = planner.scratch(name, (*out.shape[:4], shards, out.shape[4]), FP32)
    # As one log-sum-exp, a total would be lost beside the huge scores that masks make.
    statistics, first = planner.scratch(name, (*out.shape[:4], shards, 2), FP32), 0
    for keys in parts:
        own, first = Span(first, keys.shards), first + keys.shards
        emit(keys, results.along(4, own), statistics.along(4, own), 0.0)
    merge(planner, results, statistics, out, lse, empty)


def _emit(
    planner: Planner,
    tile: Tile,
    q: View,
    scale: float,
    in_fp32: bool,
    keys: Keys,
    target: View,
    statistics: View | None,
    empty: float,
) -> None:
    shuffles, width = planner.loads_texels("attention"), target.shape[5]
    burst = max(1, min(tile.rows, 4 >> (tile.chunks - 1).bit_length())) if shuffles else tile.rows
    constants = {"LANES": tile.lanes, "TEAMS": tile.teams, "ROWS": tile.rows, "CHUNKS": tile.chunks, "STEP": tile.step}
    constants |= {"RAGGED": tile.dim % tile.step != 0, "STATISTICS": statistics.shape[5] if statistics else 0}
    constants |= {"BURST": burst, "FUSES": shuffles and planner.limits.fuses_multiply_add}
    constants |= {**tile.matrix.constants, "SPLITS_WEIGHTS": in_fp32} if tile.matrix else {}
    kernel = "attention_matrices" if tile.matrix else "attention"

    def build(box: Box) -> Dispatch:
        batch, heads, tokens, members, shards = box
        bound, rows = keys.bound(box[:4], shards), tokens.size * members.size
        sources = [Source.of(q.part((*box[:4], span(tile.dim))), tile.step), *bound.sources]
        results = Source.of(target.part((*box, span(width))), tile.run)
        launch = Launch(planner, results.operand([5]), [source.operand() for source in sources], run=tile.run)

        # A binding that may be written cannot share the spare one, so the target stands in.
        stand_in = results.reach.transposed(())
        noted = Source.of(statistics.part((*box, span(statistics.shape[5]))) if statistics else stand_in, 1)
        window = planner.window(noted.reach, written=True)
        windows = {_STATISTICS_BINDING: window, _STATUS_BINDING: bound.status or window}
        parameters = {
            "rows": rows,
            "dim": tile.dim,
            "members": divisor(members.size),
            "heads": divisor(heads.size),
            "pitches": [[*source.pitches, 0, 0, 0, 0, 0][:5] for source in (*sources, results, noted)],
            "statistics_offset": noted.reach.offset - window.offset // 4,
            "scale": number(scale, FP32).bits,
            "empty": number(empty, FP32).bits,
            **bound.parameters,
        }
        workgroups = ceil_div(rows, tile.height), shards.size, batch.size * heads.size
        tiles, read = ceil_div(bound.depth, tile.keys), workgroups[1] * workgroups[2] * bound.depth
        work = math.prod(workgroups) * tiles * tile.work + read * (tile.dim + width) * WORK_PER_BYTE
        trips = tiles * tile.trips + tile.rows
        dispatch = launch.dispatch(kernel, constants | bound.constants, parameters, workgroups, trips, work, windows)
        return replace(dispatch, flops=0 if bound.status else 2 * rows * read * (tile.dim + width))

    batch, heads, tokens, members, _ = q.shape
    axes = [Axis(batch), Axis(heads), Axis(tokens, (tile.height, 1)), Axis(members), Axis(keys.shards)]
    planner.emit(axes, build)
