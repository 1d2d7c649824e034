"""Pools."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from vkaccel.errors import UnsupportedSizesError
from vkaccel.formats.onnx.arrays import positions
from vkaccel.formats.onnx.operators.indexing import take, take_along
from vkaccel.formats.onnx.operators.normalization import norm
from vkaccel.formats.onnx.operators.reductions import arg_max, mean
from vkaccel.formats.onnx.operators.registry import TRANSLATORS, Call, translates
from vkaccel.formats.onnx.operators.windows import Window, as_image, from_image, sliding, windows
from vkaccel.formats.onnx.values import Value, emit, extremes
from vkaccel.graph.dtypes import FP32, INT32, INT64
from vkaccel.plan.sizes import same


def _spatial_axes(x: Value) -> range:
    if 0 in x.shape[2:]:
        raise ValueError(f"shape {list(x.shape)} has nothing to pool")
    return range(2, x.rank)


TRANSLATORS |= {
    "GlobalAveragePool": lambda x: mean(x, _spatial_axes(x)),
    "GlobalMaxPool": lambda x: x.reduce("MAX", _spatial_axes(x)),
}


@translates("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return norm(x, p, _spatial_axes(x))


def _is_plain(x: Value, geometry: Sequence[Window]) -> bool:
    """Whether the Graph's pools can do it."""
    inside = all(w.dilation == 1 and 0 <= w.before < w.taps and w.overhang < w.taps for w in geometry)
    return inside and len(geometry) <= 2 and x.size > 0


def _pooled(kind: str, x: Value, geometry: Sequence[Window]) -> Value:
    image, geometry = as_image(x, geometry)
    shape = (x.shape[0], *(window.outputs for window in geometry), x.shape[1])
    kernel = tuple(window.taps for window in geometry)
    return from_image(
        emit(kind, [image], shape, x.dtype, None, settings=(), kernel=kernel, **sliding(geometry)), x.rank
    )


def _starts(window: Window) -> Value:
    """Where the first tap of each output lies."""
    return positions(window.outputs, INT32) * window.stride - window.before


def _patches(x: Value, geometry: Sequence[Window], fill: float) -> Value:
    """[batch, channels, outputs..., taps]"""
    for axis, window in reversed(list(enumerate(geometry, start=2))):
        places = _starts(window).along(0, 2) + positions(window.taps, INT32) * window.dilation
        places = ((places >= 0) & (places < window.size)).where(places, window.size)
        x = take(x.pad([(0, int(other == axis)) for other in range(x.rank)], fill), places, axis)
    x = x.transpose([0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])
    return x.reshape(*x.shape[: 2 + len(geometry)], math.prod(window.taps for window in geometry))


def _tap_counts(window: Window, with_pads: bool) -> Value:
    """For each output, the taps that count toward its mean; or one number, if all of them always do."""
    is_unpadded = same(window.before, 0) and same(window.after, 0)
    if (with_pads or is_unpadded) and not window.rounds_up and window.travel >= 0:
        return Value.of([window.taps], FP32)
    low, high = (-window.before, window.size + window.after) if with_pads else (0, window.size)

    def taps_before(end: int) -> Value:
        return (((end - _starts(window)).maximum(0) + (window.dilation - 1)) / window.dilation).minimum(window.taps)

    return (taps_before(high) - taps_before(low)).maximum(1).cast(FP32)


@translates("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    call: Call,
) -> list[Value]:
    geometry = windows(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    if _is_plain(x, geometry) and not call.wants(1):
        return [_pooled("MAX_POOL2D", x, geometry)]
    patches = _patches(x, geometry, extremes(x.dtype)[0])
    largest = patches.reduce("MAX", [-1])
    if not call.wants(1):
        return [largest.at(-1, 0)]
    order = [0, 1, *range(2, x.rank)[:: -1 if storage_order else 1]]
    places = _patches(positions(x.size, INT32).reshape(*(x.shape[a] for a in order)).transpose(order), geometry, -1)
    first = arg_max(patches.equals(largest) & (places >= 0), axis=-1)
    return [largest.at(-1, 0), take_along(places, first, -1).at(-1, 0).cast(INT64)]


@translates("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    geometry = windows(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    overhangs = any(window.dilation > 1 and window.overhang > window.after for window in geometry)
    if ceil_mode and count_include_pad and overhangs:
        raise UnsupportedSizesError(
            "with dilations and count_include_pad, ONNX's tests and ONNX Runtime disagree on the divisor of a window "
            "that ceil_mode takes past the pads; make the pads cover it"
        )
    counts = (_tap_counts(w, bool(count_include_pad)).along(axis, x.rank) for axis, w in enumerate(geometry, start=2))
    if _is_plain(x, geometry):
        sums = _pooled("SUM_POOL2D", x, geometry)
    else:
        sums = _patches(x, geometry, 0).reduce("SUM", [-1], keep=False)
    return sums / reduce(operator.mul, counts)


@translates("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    geometry = windows(x, kernel_shape, auto_pad, dilations, pads, strides, ceil_mode)
    return norm(_patches(x, geometry, 0), p, [-1]).at(-1, 0)
