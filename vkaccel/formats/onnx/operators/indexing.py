"""Operators that take or place elements by index. An index out of range is an error of the run that meets it."""

import math
from collections.abc import Sequence

import numpy as np

from vkaccel.errors import TooLargeError, UnsupportedError
from vkaccel.formats.onnx import host
from vkaccel.formats.onnx.arrays import positions
from vkaccel.formats.onnx.operators.registry import chosen, translates
from vkaccel.formats.onnx.settings import size_in
from vkaccel.formats.onnx.values import Value, emit, extremes, full, without
from vkaccel.graph.dtypes import BOOL, INT32, INT64, UINT64
from vkaccel.plan.sizes import Span, hint, power_of_two_over, span, usually_at_most

# A scatter that combines its updates compares each with each place that it could go to.
_MOST_COMPARISONS = 2**27


def _check_known(indices: Value, size: int) -> None:
    if indices.size and not size:
        raise ValueError("it has indices into an empty axis")
    if indices.known is not None and indices.size:
        for index in (int(indices.known.min()), int(indices.known.max())):
            if not -size <= index < size:
                raise ValueError(f"index {index} is out of range; it must be from {-size} to {size - 1}")


def take_rows(rows: Value, indices: Value) -> Value:
    """Of [batch, rows, columns], by [batch, count]."""
    _check_known(indices, rows.shape[1])
    if rows.shape[0] != indices.shape[0]:
        raise ValueError("the indices do not match the data's shape")
    shape = (*indices.shape, rows.shape[2])
    return emit("TAKE", [rows, indices], shape, rows.dtype, lambda x, i: x[np.arange(len(x))[:, None], i])


@translates("Gather")
def take(x: Value, indices: Value, axis: int = 0) -> Value:
    axis = x.axis(axis)
    _check_known(indices, x.shape[axis])
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if (run := _as_span(indices, x.shape[axis])) is not None:
        return x.part(axis, run).reshape(*shape)
    if x.order is not None and indices.rank == 1:
        return take(x.physical()[0], indices, x.order[axis]).transpose(x.order)
    outer = math.prod(x.shape[:axis])
    rows = x.reshape(outer, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return take_rows(rows, indices.reshape(1, indices.size).expand((outer, 1))).reshape(*shape)


def _as_span(indices: Value, size: int) -> Span | None:
    """Known indices that count up or down by ones only need a view."""
    if indices.known is None or not indices.size:
        return None
    listed = indices.known.reshape(-1).astype(INT64)
    if listed.min() < 0 <= listed.max():  # counting from both ends
        return None
    first = int(listed[0]) + (size if listed[0] < 0 else 0)
    return next((Span(first, len(listed), step) for step in (1, -1) if (np.diff(listed) == step).all()), None)


def _as_rows(x: Value, axis: int) -> Value:
    return x.moveaxis(axis, -1).reshape(math.prod(without(x.shape, axis)), x.shape[axis], 1)


def _from_rows(rows: Value, shape: Sequence[int], axis: int) -> Value:
    return rows.reshape(*without(tuple(shape), axis), shape[axis]).moveaxis(-1, axis)


@translates("GatherElements")
def take_along(x: Value, indices: Value, axis: int = 0) -> Value:
    axis = x.axis(axis)
    for other, size in zip(range(x.rank), indices.shape, strict=True):
        x = x if other == axis else x.part(other, span(size))
    listed = _as_rows(indices, axis)
    return _from_rows(take_rows(_as_rows(x, axis), listed.reshape(*listed.shape[:2])), indices.shape, axis)


def _offsets(coordinates: Sequence[Value], sizes: Sequence[int]) -> Value:
    """Into the flattened axes. Looking each coordinate up checks it, and counts a negative one from the end."""
    total = full((), 0, INT32)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        total = total * size + take(positions(size, INT32), coordinate)
    return total


def _tuples(indices: Value, sizes: Sequence[int]) -> Value:
    coordinates = [indices.at(-1, axis) for axis in range(indices.shape[-1])]
    return _offsets(coordinates, sizes[: len(coordinates)]).expand(indices.shape[:-1])


@translates("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    rows = x.reshape(*map(math.prod, (x.shape[:batch_dims], x.shape[batch_dims:end], x.shape[end:])))
    listed = _tuples(indices, x.shape[batch_dims:]).reshape(rows.shape[0], math.prod(indices.shape[batch_dims:-1]))
    return take_rows(rows, listed).reshape(*indices.shape[:-1], *x.shape[end:])


def _put(rows: Value, offsets: Value, updates: Value, reduction: str) -> Value:
    """Into [rows, columns], at offsets that are in range."""
    offsets, updates = offsets.reshape(1, offsets.size), updates.reshape(1, offsets.size, rows.shape[1])
    if not updates.size:
        return rows
    if reduction == "none":
        return emit("PUT", [rows.reshape(1, *rows.shape), offsets, updates], (1, *rows.shape), rows.dtype, host.put)
    least, most = extremes(rows.dtype)
    ways = {"add": ("SUM", 0), "mean": ("SUM", 0), "mul": ("PRODUCT", 1), "max": ("MAX", least), "min": ("MIN", most)}
    kind, neutral = chosen(ways, "reduction", reduction)
    if offsets.size * updates.size > _MOST_COMPARISONS or rows.dtype == BOOL:
        raise TooLargeError(f"it cannot combine {offsets.size:,} updates of {rows.dtype}; use fewer, or numbers")
    # Updates for one place all get their total, so it does not matter which of them is stored last.
    alike = offsets.reshape(-1, 1, 1).equals(offsets.reshape(1, -1, 1))
    total = alike.where(updates, neutral).reduce(kind, [1], keep=False)
    old = take(rows, offsets.reshape(-1))
    new = {"SUM": old.__add__, "PRODUCT": old.__mul__, "MAX": old.maximum, "MIN": old.minimum}[kind](total)
    if reduction == "mean":
        if not new.is_float:
            raise UnsupportedError("it cannot average integers")
        new = new / (alike.cast(new.dtype).reduce("SUM", [1], keep=False) + 1)
    return _put(rows, offsets, new, "none")


@translates("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    rows = x.reshape(math.prod(x.shape[: indices.shape[-1]]), math.prod(x.shape[indices.shape[-1] :]))
    return _put(rows, _tuples(indices, x.shape), updates, reduction).reshape(*x.shape)


@translates("Scatter", "ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    coordinates = [
        indices if other == x.axis(axis) else positions(size).along(other, x.rank)
        for other, size in enumerate(indices.shape)
    ]
    return _put(x.reshape(x.size, 1), _offsets(coordinates, x.shape), updates, reduction).reshape(*x.shape)


@translates("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, first: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis, length = cache.axis(axis), cache.shape[axis]
    places = positions(update.shape[axis]) + (0 if first is None else first.along(0, axis + 1))
    if chosen({"linear": False, "circular": True}, "mode", mode):
        places = places - places / length * length
    coordinates = [*(positions(size).along(other, axis + 1) for other, size in enumerate(cache.shape[:axis])), places]
    rows = cache.reshape(math.prod(cache.shape[: axis + 1]), math.prod(cache.shape[axis + 1 :]))
    return _put(rows, _offsets(coordinates, cache.shape[: axis + 1]), update, "none").reshape(*cache.shape)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, places = size_in(depth), indices.cast(INT64).reshape(*indices.shape, 1)
    hot = places.equals(positions(count)) | places.equals(positions(count) - count)
    return hot.where(values.at(0, 1), values.at(0, 0)).moveaxis(-1, axis)


@translates("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, ends = positions(x.shape[time_axis]).along(time_axis, x.rank), lengths.along(batch_axis, x.rank)
    return take_along(x, (times < ends).where(ends - 1 - times, times).expand(x.shape), time_axis)


@translates("TopK")
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis, count = x.axis(axis), size_in(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but must be from 0 to {x.shape[axis]}")
    rows, shape = _as_rows(x, axis), (*x.shape[:axis], count, *x.shape[axis + 1 :])
    found = _best(rows.reshape(*rows.shape[:2]), count, bool(largest))
    return [_from_rows(each, shape, axis) for each in (take_rows(rows, found), found.cast(INT64))]


def _best(x: Value, k: int, largest: bool) -> Value:
    """The positions in each row. The best k lie in the k chunks whose own best are best, so only those are sorted."""

    def ranked(terms: Value, largest: bool) -> Value:
        return emit("TOPK", [terms], (rows, k), INT32, k=k, largest=largest)

    rows, length = x.shape
    if not k or x.dtype == UINT64 or usually_at_most(x.size, 2**14 - 1) or usually_at_most(length // k, 31):
        return ranked(x, largest)
    width = power_of_two_over(math.isqrt(hint(length // k) // 2) + 1)  # near the root, so the two sorts cost alike
    if length <= (k - 1) * width:  # there are fewer than k chunks; this guards against shorter rows in later runs
        return ranked(x, largest)
    # NaN counts as the largest of all. Padding loses every tie, since it comes last.
    worst = extremes(x.dtype)[0] if largest else math.nan if x.is_float else extremes(x.dtype)[1]
    chunks = x.pad([(0, 0), (0, -length % width)], worst).reshape(rows, -1, width)
    kind, nan_mode = ("REDUCE_MAX", "PROPAGATE") if largest else ("REDUCE_MIN", "IGNORE")
    picked = ranked(emit(kind, [chunks], (*chunks.shape[:2], 1), x.dtype, axis=2, nan_mode=nan_mode).at(2, 0), largest)
    in_order = take_along(picked, ranked(picked, False), 1)
    found = ranked(take_rows(chunks, in_order).reshape(rows, k * width), largest)
    return take_along(in_order, found / width, 1) * width + (found & width - 1)
