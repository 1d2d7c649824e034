"""Operators that make constants, tell shapes, or only rearrange elements."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx.arrays import concat, positions
from vkaccel.formats.onnx.host import FP64
from vkaccel.formats.onnx.operators.indexing import take
from vkaccel.formats.onnx.operators.registry import TRANSLATORS, Call, chosen, translates
from vkaccel.formats.onnx.protos import dtype_of
from vkaccel.formats.onnx.settings import integer, integers, size_in, sizes_in
from vkaccel.formats.onnx.values import Value, full
from vkaccel.graph.dtypes import BOOL, FP32, INT32, INT64
from vkaccel.plan.sizes import Span, ceil_div, clipped, maximum, span
from vkaccel.plan.specs import Array

Integers: TypeAlias = Value | Sequence[int]

TRANSLATORS |= {
    "Concat": lambda *parts, axis: concat(parts, axis),
    "Expand": lambda x, shape: x.expand(sizes_in(shape)),
    "Identity": lambda x: x,
    "Shape": lambda x, *, start=0, end=None: Value.of_sizes(x.shape[start:end]),
    "Size": lambda x: Value.of_sizes(x.size),
    "Transpose": lambda x, *, perm=None: x.transpose(range(x.rank)[::-1] if perm is None else perm),
}


@translates("Constant")
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    options = ((value, None), (value_float, FP32), (value_floats, FP32), (value_int, INT64), (value_ints, INT64))
    given = [Value.of(values, dtype) for values, dtype in options if values is not None]
    if len(given) != 1:
        raise ValueError("it must have exactly one value")
    return given[0]


@translates("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    return (Value.of(0, FP32) if value is None else Value.of(value.reshape(()))).expand(sizes_in(shape))


@translates("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, end, step = (x.on_host().reshape() for x in (start, limit, delta))
    if step.needed() == 0:
        raise ValueError("delta is 0")
    if start.is_float:
        count = size_in(((end.cast(FP64) - first.cast(FP64)) / step.cast(FP64)).apply("CEIL"))
    else:
        count = -((size_in(first) - size_in(end)) // integer(step))
    steps: Value = positions(clipped(count, 0), start.dtype) * step.needed().item()
    return steps if first.number() == 0 else steps + first


@translates("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    return _diagonals(x).equals(k).cast(x.dtype if dtype is None else dtype_of(dtype))


@translates("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = 0 if k is None else k.reshape()
    return (_diagonals(x) >= diagonal if upper else _diagonals(x) <= diagonal).where(x, 0)


def _diagonals(x: Value) -> Value:
    return positions(x.shape[-1]) - positions(x.shape[-2]).along(0, 2)


@translates("Dropout")
def dropout(x: Value, ratio: Value | float = 0.5, training: Value | None = None, *, seed: int = 0) -> list[Value]:
    if training is not None and integer(training) and (not isinstance(ratio, Value) or ratio.needed().any()):
        raise UnsupportedError("it draws random numbers in training mode; export the model for inference")
    return [x, full(x.shape, True, BOOL)]


@translates("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return x.reshape(*(size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes_in(shape))))


@translates("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@translates("Squeeze")
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    dropped = {a for a in range(x.rank) if x.shape[a] == 1} if axes is None else set(map(x.axis, integers(axes)))
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@translates("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    rank, sizes = x.rank + len(integers(axes)), list(x.shape)
    for axis in sorted(np.lib.array_utils.normalize_axis_tuple(integers(axes), rank)):
        sizes.insert(axis, 1)
    return x.reshape(*sizes)


@translates("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = sizes_in(repeats)
    if any(count < 0 for count in counts):
        raise ValueError(f"repeats is {counts}, but must not be negative")
    return x.tile(counts)


@translates("Slice")
def slice_(
    x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Value | None = None
) -> Value:
    firsts = sizes_in(starts)
    axes, strides = range(len(firsts)) if axes is None else axes, [1] * len(firsts) if steps is None else steps
    for axis, start, end, step in zip(integers(axes), firsts, sizes_in(ends), integers(strides), strict=True):
        x = x.part(axis, _slice_span(x.shape[x.axis(axis)], start, end, clipped(step, -(2**31), 2**31)))
    return x


def _slice_span(size: int, start: int, end: int, step: int) -> Span:
    if step == 0:
        raise ValueError("a step is 0")
    start, end = (index + size if index < 0 else index for index in (start, end))
    if step > 0:
        start = clipped(start, 0, size)
        return span(start, clipped(end, start, size), step)
    start = clipped(start, 0, size - 1) if size else -1
    return Span(start, ceil_div(start - clipped(end, -1, start), -step), step)


@translates("Split")
def split(x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0, call: Call) -> list[Value]:
    size, count = x.shape[x.axis(axis)], len(call.node.outputs)
    each = ceil_div(size, count)
    lengths = [clipped(size - each * i, 0, each) for i in range(count)] if split is None else sizes_in(split)
    if sum(lengths) != size or len(lengths) != count or any(n < 0 for n in lengths) or num_outputs not in (0, count):
        raise ValueError(f"it cannot cut {size} elements into {count} parts of {lengths}")
    return [x.part(axis, span(end - length, end)) for length, end in zip(lengths, accumulate(lengths), strict=True)]


@translates("Pad")
def pad(
    x: Value, pads: Integers, value: Value | float | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    counts, chosen_axes = sizes_in(pads), range(x.rank) if axes is None else list(map(x.axis, integers(axes)))
    pairs = zip(counts[: len(counts) // 2], counts[len(counts) // 2 :], strict=True)
    by_axis = dict(zip(chosen_axes, pairs, strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if source_of := chosen({"constant": None, "edge": _edge, "reflect": _reflected, "wrap": _wrapped}, "mode", mode):
        x = x.pad([(0 if before >= 0 else before, 0 if after >= 0 else after) for before, after in widths])
        for axis, (before, after) in enumerate(widths):
            if before > 0 or after > 0:
                x = _with_borders(x, axis, clipped(before, 0), clipped(after, 0), source_of)
        return x
    if not isinstance(value, Value) or value.known is not None:
        return x.pad(widths, value.needed().item() if isinstance(value, Value) else value or 0)
    return full(x.shape, True, BOOL).pad(widths).where(x.pad(widths), value.reshape())


def _with_borders(x: Value, axis: int, before: int, after: int, source_of: Callable[[Value, int], Value]) -> Value:
    """Only the borders are gathered, since a slice copies faster."""
    if not (size := x.shape[axis]):
        raise ValueError(f"axis {axis} has no element to repeat")
    left, right = positions(before, INT32) - before, positions(after, INT32) + size
    return concat([take(x, source_of(left, size), axis), x, take(x, source_of(right, size), axis)], axis)


def _edge(places: Value, size: int) -> Value:
    return places.maximum(0).minimum(size - 1)


def _wrapped(places: Value, size: int) -> Value:
    rest = places - places / size * size
    return (rest < 0).where(rest + size, rest)


def _reflected(places: Value, size: int) -> Value:
    last = size - 1
    return last - abs(_wrapped(places, maximum(2 * last, 1)) - last)


@translates("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, _, height, width), side = x.shape, blocksize
    depth = x.shape[1] // side**2
    channels, order = chosen(
        {"DCR": ((side, side, depth), (0, 4, 1, 5, 2, 3)), "CRD": ((depth, side, side), (0, 4, 2, 5, 3, 1))},
        "mode",
        mode,
    )
    pixels = x.reshape(batch, *channels, height, width).transpose(order)
    return pixels.reshape(batch, height * side, width * side, depth).moveaxis(3, 1)


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), side = x.shape, blocksize
    order = chosen({"DCR": (0, 2, 4, 3, 5, 1), "CRD": (0, 2, 4, 1, 3, 5)}, "mode", mode)
    pixels = x.reshape(batch, depth, height // side, side, width // side, side).transpose(order)
    return pixels.reshape(batch, height // side, width // side, depth * side**2).moveaxis(3, 1)
