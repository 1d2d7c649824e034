"""Resize. Along each axis in turn, a result is a weighted sum of neighbours that the shapes alone decide."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from vkaccel.formats.onnx.operators.indexing import take
from vkaccel.formats.onnx.operators.registry import chosen, translates
from vkaccel.formats.onnx.values import Value, check_table, extremes, integers, positions
from vkaccel.graph.dtypes import FP32, INT32, Array

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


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
    check_table(8 * max((count for count, _ in targets), default=0))
    result = x.cast(FP32) if radius else x
    for axis, region, (count, length) in zip(axes, regions, targets, strict=True):
        size = x.shape[axis]
        if length == size and tuple(region) == (0, 1):
            continue
        places = _places(coordinate_transformation_mode, size, count, length, region)
        if radius:
            stretch = max(size / length, 1) if antialias else 1
            neighbours, weights = _filter(places, radius, stretch, cubic_coeff_a)
            weights = weights * ((neighbours >= 0) & (neighbours < size)) if exclude_outside else weights
            result = _weighted(result, neighbours, (weights / weights.sum(0)).astype(FP32), axis)
        else:
            result = _sampled(result, chosen(_NEAREST, "nearest_mode", nearest_mode)(places), axis)
        if crops:
            inside = Value.of((places >= 0) & (places <= size - 1)).along(axis, x.rank)
            result = inside.where(result, extrapolation_value)
    if radius and not x.is_float:
        result = result.apply("ROUND").maximum(extremes(x.dtype)[0]).minimum(extremes(x.dtype)[1])
    return result.cast(x.dtype)


def _sampled(x: Value, places: Array, axis: int) -> Value:
    return take(x, Value.of(places.clip(0, x.shape[axis] - 1).astype(INT32)), axis)


def _weighted(x: Value, neighbours: Array, weights: Array, axis: int) -> Value:
    if len(weights) > 4:
        terms = _sampled(x, neighbours, axis) * Value.of(weights).reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
        return terms.reduce("SUM", [axis], keep=False)
    pairs = zip(neighbours, weights, strict=True)  # these few fuse into one pass
    return reduce(operator.add, (_sampled(x, each, axis) * Value.of(w).along(axis, x.rank) for each, w in pairs))


def _targets(given: Sequence[int], scales: Value | None, sizes: Value | None, policy: str) -> list[tuple[int, float]]:
    """For each axis: the number of results, and their length before it was rounded to that."""
    if sizes is None or not sizes.size:
        factors = [] if scales is None else scales.needed().tolist()
        if len(factors) != len(given) or min(factors, default=1) <= 0:
            raise ValueError(f"it needs sizes, or a positive scale for each of {len(given)} axes, but has {factors}")
        # In FP32, so that 10 elements at a scale of 0.7 give 7.
        return [(int(np.float32(size * factor)), size * factor) for size, factor in zip(given, factors, strict=True)]
    pick = chosen({"stretch": None, "not_larger": min, "not_smaller": max}, "keep_aspect_ratio_policy", policy)
    if pick is None:
        return [(count, count) for count in integers(sizes)]
    factor = pick(count / size for count, size in zip(integers(sizes), given, strict=True))
    return [(math.floor(size * factor + 0.5), size * factor) for size in given]


def _places(mode: str, size: int, count: int, length: float, region: Sequence[float]) -> Array:
    """Where each result lies in the input."""
    steps, (start, end) = positions(count).needed().astype(float), region

    def shrunk(places: Array) -> Array:
        """A scale is an FP32, and so is the quotient: 4 / 0.8 must be 5, and not a little less."""
        exact = places * size / (length or 1)
        return exact if isinstance(length, int) else exact.astype(np.float32).astype(float)

    centres = shrunk(steps + 0.5)
    across = steps * (size - 1) / (count - 1) if count > 1 else 0 * steps
    ways = {
        "half_pixel": centres - 0.5,
        "half_pixel_symmetric": centres - 0.5 + size / 2 * (1 - count / (length or 1)),
        "pytorch_half_pixel": centres - 0.5 if count > 1 else 0 * steps,
        "tf_half_pixel_for_nn": centres,
        "align_corners": across,
        "asymmetric": shrunk(steps),
        "tf_crop_and_resize": (start if count > 1 else (start + end) / 2) * (size - 1) + across * (end - start),
    }
    return np.asarray(chosen(ways, "coordinate_transformation_mode", mode))


def _filter(places: Array, radius: int, stretch: float, a: float) -> tuple[Array, Array]:
    """The neighbours of each place, and their weights: [taps, places]."""
    reach = math.ceil(radius * stretch)
    check_table(2 * reach * max(len(places), 1))
    neighbours = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(neighbours - places) / stretch
    if radius == 1:
        return neighbours, np.maximum(1 - d, 0)
    return neighbours, np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))
