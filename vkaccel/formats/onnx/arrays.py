"""Values that are joined from others, or counted out."""

from collections.abc import Sequence

import numpy as np

from vkaccel.formats.onnx.values import MOST_HOST_POSITIONS, Value, emit, without
from vkaccel.graph.dtypes import INT32, INT64
from vkaccel.plan.sizes import is_static
from vkaccel.plan.specs import DType


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, axis = parts[0], parts[0].axis(axis)
    if any(x.rank != first.rank or without(x.shape, axis) != without(first.shape, axis) for x in parts):
        raise ValueError(f"shapes may differ only along axis {axis}, but are {[list(x.shape) for x in parts]}")
    parts = [x for x in parts if x.shape[axis]] or [first]
    if len(parts) == 1:
        return parts[0]
    order = parts[0].order if all(x.order == parts[0].order for x in parts) else None
    if order is not None:
        return concat([x.physical()[0] for x in parts], order[axis]).transpose(order)
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    return emit("CONCAT", parts, shape, first.dtype, lambda *arrays: np.concatenate(arrays, axis), axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    axis %= parts[0].rank + 1
    return concat([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def positions(count: int, dtype: DType = INT64) -> Value:
    """0, 1, 2 and so on."""
    if is_static(count) and count <= MOST_HOST_POSITIONS:
        return Value.of(np.arange(count, dtype=dtype))
    return emit("RANGE", [], (count,), INT32, result_shape=(count,)).cast(dtype)
