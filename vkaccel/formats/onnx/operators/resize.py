"""Resize. Along each axis in turn, a result is a weighted sum of neighbours that the shapes alone decide."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from vkaccel.formats.onnx.arrays import positions
from vkaccel.formats.onnx.operators.indexing import take
from vkaccel.formats.onnx.operators.registry import chosen, translates
from vkaccel.formats.onnx.settings import sizes_in
from vkaccel.formats.onnx.values import Value, extremes
from vkaccel.graph.dtypes import FP32, INT32
from vkaccel.plan.sizes import computed, maximum, same

_NEAREST: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda places: (places - 0.5).apply("CEIL"),
    "round_prefer_ceil": lambda places: (places + 0.5).apply("FLOOR"),
    "floor": lambda places: places.apply("FLOOR"),
    "ceil": lambda places: places.apply("CEIL"),
}


class _Axis(NamedTuple):
    size: int
    results: int
    scale: float | None  # unless it is just results / size

    def to_input(self, places: Value) -> Value:
        """A scale is an FP32, and so is the quotient: 4 / 0.8 must be 5, and not a little less."""
        return places * self.size / self.results if self.scale is None else places / self.scale


@translates("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = range(x.rank) if axes is None else list(map(x.axis, axes))
    crops, radius = (
        coordinate_transformation_mode == "tf_crop_and_resize",
        chosen({"nearest": 0, "linear": 1, "cubic": 2}, "mode", mode),
    )
    regions = roi.needed().astype(float).reshape(2, -1).T.tolist() if crops and roi else [(0, 1)] * len(axes)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    result = x.cast(FP32) if radius else x
    for axis, region, target in zip(axes, regions, targets, strict=True):
        size, count, scale = target
        if (same(count, size) if scale is None else scale == 1) and tuple(region) == (0, 1):
            continue
        places = _places(coordinate_transformation_mode, target, region)
        if radius:
            stretch = max(1 / (scale or (count or 1) / size), 1) if antialias else 1
            neighbours, weights = _filter(places, radius, stretch, cubic_coeff_a)
            weights = ((neighbours >= 0) & (neighbours < size)).where(weights, 0) if exclude_outside else weights
            result = _weighted(result, neighbours, weights / weights.reduce("SUM", [0]), axis)
        else:
            result = _sampled(result, chosen(_NEAREST, "nearest_mode", nearest_mode)(places), axis)
        if crops:
            result = ((places >= 0) & (places <= size - 1)).along(axis, x.rank).where(result, extrapolation_value)
    if radius and not x.is_float:
        result = result.apply("ROUND").maximum(extremes(x.dtype)[0]).minimum(extremes(x.dtype)[1])
    return result.cast(x.dtype)


def _sampled(x: Value, places: Value, axis: int) -> Value:
    return take(x, places.cast(INT32).maximum(0).minimum(x.shape[axis] - 1), axis)


def _weighted(x: Value, neighbours: Value, weights: Value, axis: int) -> Value:
    if (taps := weights.shape[0]) > 4:
        terms = _sampled(x, neighbours, axis) * weights.reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
        return terms.reduce("SUM", [axis], keep=False)
    # These few fuse into one pass.
    each = (_sampled(x, neighbours.at(0, tap), axis) * weights.at(0, tap).along(axis, x.rank) for tap in range(taps))
    return reduce(operator.add, each)


def _targets(given: Sequence[int], scales: Value | None, sizes: Value | None, policy: str) -> list[_Axis]:
    if sizes is None or not sizes.size:
        factors = [] if scales is None else scales.needed().tolist()
        if len(factors) != len(given) or not all(0 < factor < math.inf for factor in factors):
            raise ValueError(f"it needs sizes, or a positive scale for each of {len(given)} axes, but has {factors}")
        return [_Axis(size, _scaled(size, factor), factor) for size, factor in zip(given, factors, strict=True)]
    pairs = list(zip(given, sizes_in(sizes), strict=True))
    if any(count < 0 for _, count in pairs):
        raise ValueError(f"sizes is {sizes_in(sizes)}, but must not be negative")
    if (
        pick := chosen({"stretch": None, "not_larger": min, "not_smaller": max}, "keep_aspect_ratio_policy", policy)
    ) is None:
        return [_Axis(size, count, None) for size, count in pairs]
    factor = pick(int(count) / int(size) for size, count in pairs)
    return [_Axis(size, math.floor(int(size) * factor + 0.5), factor) for size in given]


def _scaled(size: int, factor: float) -> int:
    numerator, denominator = factor.as_integer_ratio()
    return size * numerator // denominator if denominator <= 64 else computed(_scaled_in_fp32, size, factor)


def _scaled_in_fp32(size: int, factor: float) -> int:
    """So that 10 elements at a scale of 0.7 give 7."""
    return int(np.float32(size * factor))


def _places(mode: str, axis: _Axis, region: Sequence[float]) -> Value:
    """Where each result lies in the input."""
    (size, count, _), (start, end) = axis, region
    steps = positions(count, FP32)

    def centres() -> Value:
        return axis.to_input(steps + 0.5)

    def corner_to_corner() -> Value:
        return steps * (size - 1) / maximum(count - 1, 1)

    def real(number: int) -> Value:
        return Value.of_sizes(number).cast(FP32)

    def cropped() -> Value:
        return real(size - 1) * (start if count > 1 else (start + end) / 2) + corner_to_corner() * (end - start)

    ways: dict[str, Callable[[], Value]] = {
        "half_pixel": lambda: centres() - 0.5,
        "half_pixel_symmetric": lambda: centres() - 0.5 + (real(size) - axis.to_input(real(count))) * 0.5,
        "pytorch_half_pixel": lambda: centres() - 0.5 if count > 1 else steps,
        "tf_half_pixel_for_nn": centres,
        "align_corners": corner_to_corner,
        "asymmetric": lambda: axis.to_input(steps),
        "tf_crop_and_resize": cropped,
    }
    places: Value = chosen(ways, "coordinate_transformation_mode", mode)()
    return places


def _filter(places: Value, radius: int, stretch: float, a: float) -> tuple[Value, Value]:
    """The neighbours of each place, and their weights: [taps, places]."""
    reach = math.ceil(radius * stretch)
    neighbours = places.apply("FLOOR") + (positions(2 * reach, FP32) + (1 - reach)).along(0, 2)
    distance = abs(neighbours - places) / stretch
    if radius == 1:
        return neighbours, (1 - distance).maximum(0)
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return neighbours, (distance <= 1).where(near, (distance < 2).where(far, 0))
