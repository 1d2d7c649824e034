"""Copies between views: on the host for constants, else with identity.comp, move.comp or transpose.comp."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import INT32, INT48, UINT8, UINT16
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View, merged
from vkaccel.plan.plan import VECTOR_BYTES, Dispatch, Window
from vkaccel.plan.sizes import (
    Span,
    ceil_div,
    common_factor,
    hint,
    is_at_least,
    maximum,
    minimum,
    round_up,
    same,
    sizes_of,
    span,
)
from vkaccel.plan.specs import Shape, TensorSpec

_STATUS_BINDING = 10
# Up to this size a CPU starts identity.comp sooner. Past it, the texel loads of move.comp are faster.
_FEW_BYTES = 2**14
_BIT_TYPES = {1: UINT8, 2: UINT16, 4: INT32, 8: INT48}
# Cuts at multiples of this keep the runs of any type aligned.
ALIGNED_CUTS = (64, 1)


def as_bits(view: View) -> View:
    """Moving bits, not values, keeps NaN payloads and subnormals."""
    return view._replace(dtype=_BIT_TYPES[view.dtype.itemsize])


def axes_of(shape: Shape) -> list[Axis]:
    return [Axis(size, ALIGNED_CUTS if axis == len(shape) - 1 else (1,)) for axis, size in enumerate(shape)]


def dense(planner: Planner, view: View) -> View:
    """The view itself if its elements lie in order, and otherwise a copy."""
    if view.dense:
        return view
    if planner.is_constant(view):
        read = planner.reader(view)
        return planner.derived(view, TensorSpec(view.storage.spec.name, view.shape, view.dtype), lambda: [read()])
    return copied(planner, view)


def copied(planner: Planner, view: View) -> View:
    target = planner.scratch(view.storage.spec.name, view.shape, view.dtype)
    copy(planner, view, target)
    return target


def reshaped(planner: Planner, view: View, shape: Shape) -> View:
    result = view.reshaped(shape) or dense(planner, view).reshaped(shape)
    assert result is not None
    return result


def with_contiguous_rows(planner: Planner, view: View) -> View:
    return view if same(view.shape[-1], 1) or same(view.strides[-1], 1) else dense(planner, view)


def padded(planner: Planner, view: View, widths: Sequence[tuple[int, int]], fill: Any = 0) -> View:
    """`widths` are the elements to add before and after each axis."""
    widened = [axis for axis, (before, after) in enumerate(widths) if not (same(before, 0) and same(after, 0))]
    if not widened:
        return view
    name, source = view.storage.spec.name, as_bits(view)
    bits = int(np.array(fill, view.dtype).view(source.dtype))
    pairs = list(zip(view.shape, widths, strict=True))
    spread = source.part([span(-before, size + after) for size, (before, after) in pairs])
    if planner.is_constant(spread):
        read, spec = planner.reader(source), TensorSpec(name, spread.shape, view.dtype)
        key = (view, tuple(widths), bits)
        return planner.derived(key, spec, lambda: [np.pad(read(), widths, constant_values=bits).view(view.dtype)])

    result = planner.scratch(name, spread.shape, view.dtype)
    insides = [Span(before, size) for size, (before, _) in pairs]
    # The axes after the last padded one join it, if they lie in order.
    last = widened[-1]
    inner = math.prod(view.shape[last + 1 :])
    if joined := spread.reshaped((*spread.shape[:last], spread.shape[last] * inner)):
        spread, insides = joined, [*insides[:last], Span(insides[last].start * inner, insides[last].size * inner)]
    target = reshaped(planner, as_bits(result), spread.shape)

    def build(box: Box) -> Dispatch:
        needed = [_overlap(part, inside) for part, inside in zip(box, insides, strict=True)]
        launch = Launch(planner, target.part(box), [Operand(spread.part(box), spread.part(needed))], rows="kept")
        before = [inside.start - part.start for part, inside in zip(box, insides, strict=True)]
        parameters = {"before": before, "inside": sizes_of(insides), "fill": (bits, bits >> 32)}
        return move(launch, target.part(box), planner, {"PADDED": True}, parameters)

    planner.emit(axes_of(target.shape), build)
    return result


def _overlap(a: Span, b: Span) -> Span:
    """It has one element even if they share none."""
    start = maximum(a.start, b.start)
    return Span(start, maximum(minimum(a.stop, b.stop) - start, 1))


def copy(planner: Planner, source: View, target: View) -> None:
    source, target = merged([as_bits(source), as_bits(target)])
    is_whole = source.is_static and target.is_static and source.fills_storage and target.fills_storage
    if is_whole and not (planner.on_cpu and source.nbytes > _FEW_BYTES):
        _copy_whole(planner, source, target)
        return
    block = VECTOR_BYTES // source.dtype.itemsize
    lines = [axis for axis in range(len(source.shape) - 1) if _has_runs(source, axis, block)]
    if lines and block >= 4 and _has_runs(target, -1, block) and abs(hint(source.strides[-1])) > 1:
        _transpose(planner, source, target, lines[0], block)
        return

    def build(box: Box) -> Dispatch:
        launch = Launch(planner, target.part(box), [source.part(box)], rows="free")
        return move(launch, target.part(box), planner, {}, {})

    planner.emit(axes_of(target.shape), build)


def _has_runs(view: View, axis: int, length: int) -> bool:
    return same(view.strides[axis], 1) and is_at_least(view.shape[axis], length)


def move(
    launch: Launch,
    target: View,
    planner: Planner,
    constants: dict[str, int],
    parameters: dict[str, Any],
    status: Window | None = None,
) -> Dispatch:
    """A binding that may be written cannot share the spare one, so without a status the target stands in."""
    windows = {_STATUS_BINDING: status or planner.window(target.transposed(()), written=True)}
    parameters = {"runs": divisor(launch.runs), **parameters}
    return launch.items("move", launch.rows * launch.runs, constants, parameters, windows=windows)


def _copy_whole(planner: Planner, source: View, target: View) -> None:
    count = ceil_div(source.nbytes, VECTOR_BYTES)
    width = min(256, planner.limits.max_invocations, planner.limits.max_workgroup_size[0], count)
    vectors = min(4, ceil_div(count, width))
    kernel = planner.kernel("identity", {"COUNT": ceil_div(source.nbytes, 4), "WIDTH": width, "VECTORS": vectors})

    def build(box: Box) -> Dispatch:
        (part,) = box
        to, origin = (
            planner.window(
                View(view.storage, UINT8, (part.size * VECTOR_BYTES,), (1,), part.start * VECTOR_BYTES),
                written=view is target,
            )
            for view in (target, source)
        )
        bases = {"source_base": origin.offset // VECTOR_BYTES, "target_base": to.offset // VECTOR_BYTES}
        workgroups, work = ceil_div(part.size, width * vectors), 2 * part.size * VECTOR_BYTES * WORK_PER_BYTE
        return Dispatch(
            kernel, {1: to, 2: origin}, {"first": part.start, "end": part.stop, **bases}, (workgroups, 1, 1), 0, work
        )

    planner.emit([Axis(count, (width * vectors,))], build)


def _transpose(planner: Planner, source: View, target: View, line_axis: int, block: int) -> None:
    if block > 4 and common_factor(target.offset, *target.strides[:-1]) * target.dtype.itemsize % 4:
        # Stores that share a word need atomics, and a second copy costs less than those.
        roomy = planner.scratch(
            target.storage.spec.name, (*target.shape[:-1], round_up(target.shape[-1], block)), target.dtype
        )
        _transpose(planner, source, roomy.along(-1, span(target.shape[-1])), line_axis, block)
        copy(planner, roomy.along(-1, span(target.shape[-1])), target)
        return
    others = [axis for axis in range(len(target.shape)) if axis != line_axis]

    def build(box: Box) -> Dispatch:
        origin, to = source.part(box), target.part(box)
        sources = [Operand(origin.transposed(others), origin, [origin.strides[-1], block])]
        launch = Launch(planner, Operand(to.transposed(others), to, [to.strides[line_axis]]), sources, run=block)
        blocks = ceil_div(to.shape[line_axis], block), launch.runs
        tiles = [ceil_div(count, 16) for count in blocks]
        tile = [ceil_div(count, parts) for count, parts in zip(blocks, tiles, strict=True)]
        names = ("tile_down", "tile_across", "tiles_down", "tiles_across")
        parameters: dict[str, Any] = dict(zip(names, map(divisor, (*tile, *tiles)), strict=True))
        parameters |= {"lines": to.shape[line_axis], "line_stride": to.strides[line_axis]}
        count = launch.rows * tile[0] * tile[1] * tiles[0] * tiles[1]
        return launch.items("transpose", count, {}, parameters, work=2 * to.nbytes * WORK_PER_BYTE)

    planner.emit(
        [Axis(size, (1,) if axis in others[:-1] else ALIGNED_CUTS) for axis, size in enumerate(target.shape)], build
    )
