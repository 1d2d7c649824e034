"""Reductions, and running totals."""

import math
from collections.abc import Callable, Sequence

from vkaccel.formats.onnx.operators.elementwise import whole_root
from vkaccel.formats.onnx.operators.registry import TRANSLATORS, Translator, translates
from vkaccel.formats.onnx.settings import integer, integers
from vkaccel.formats.onnx.values import Value, emit, extremes, without
from vkaccel.graph.dtypes import FP32, INT32, INT64, UINT64, is_wide, unsigned
from vkaccel.plan.sizes import Span, minimum, upper_bound


def mean(x: Value, axes: Sequence[int]) -> Value:
    return x.reduce("SUM", axes) / math.prod(x.shape[axis] for axis in axes)


def _real(x: Value) -> Value:
    return x if x.is_float else x.cast(FP32)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    largest = x.reduce("MAX", axes)
    if x.is_float:
        shift = (abs(largest) < math.inf).where(largest, 0)
        return (x - shift).apply("EXP").reduce("SUM", axes).apply("LOG") + shift
    # The largest stays an integer, since FP32 would round it. The total is then cut toward zero.
    gaps = (largest - x).bitcast(unsigned(x.dtype)).cast(FP32)
    excess = (-gaps).apply("EXP").reduce("SUM", axes).apply("LOG")
    floored = largest + excess.cast(x.dtype)
    return floored + ((floored < 0) & (excess > 0)).cast(x.dtype)


def _length(x: Value, axes: Sequence[int]) -> Value:
    return (x * x).reduce("SUM", axes).apply("SQRT")


def _whole_length(x: Value, axes: Sequence[int]) -> Value:
    """It is exact up to 2**40. A longer vector is scaled down to that length first."""
    estimate = _length(x.cast(FP32), axes)
    unit = (estimate * 2.0**-40).cast(INT64) + 1
    terms = (abs(x).bitcast(UINT64) / unit.cast(UINT64) if x.dtype.itemsize == 8 else x).cast(INT64)
    root = whole_root((terms * terms).reduce("SUM", axes), estimate / unit.cast(FP32))
    return (root.cast(UINT64) * unit.cast(UINT64)).minimum(extremes(x.dtype)[1])


def _reduction(total: Callable[[Value, Sequence[int]], Value]) -> Translator:
    def translate(
        x: Value, axes: Value | Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        listed = {x.axis(axis) for axis in integers(axes or ())} or set(range(0 if noop_with_empty_axes else x.rank))
        result = total(x, sorted(listed)).cast(x.dtype)
        return result if keepdims else result.reshape(*(size for i, size in enumerate(x.shape) if i not in listed))

    return translate


_TOTALS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "L1": lambda x, axes: abs(x).reduce("SUM", axes),
    "L2": lambda x, axes: _length(x, axes) if x.is_float else _whole_length(x, axes),
    "LogSum": lambda x, axes: _real(x).reduce("SUM", axes).apply("LOG"),
    "LogSumExp": _log_sum_exp,
    "Max": lambda x, axes: x.reduce("MAX", axes),
    "Mean": lambda x, axes: mean(x if x.is_float or x.dtype.itemsize == 8 else x.cast(INT64), axes),
    "Min": lambda x, axes: x.reduce("MIN", axes),
    "Prod": lambda x, axes: x.reduce("PRODUCT", axes),
    "Sum": lambda x, axes: x.reduce("SUM", axes),
    "SumSquare": lambda x, axes: (x * x).reduce("SUM", axes),
}
TRANSLATORS |= {f"Reduce{name}": _reduction(total) for name, total in _TOTALS.items()}


@translates("ArgMax")
def arg_max(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = x.axis(axis)
    if not (size := x.shape[axis]):
        raise ValueError("the axis is empty")
    if is_wide(x.dtype):
        x = x.equals(x.reduce("MAX", [axis]))
    terms = x.flipped(axis) if select_last_index else x
    found = emit("ARGMAX", [terms], without(x.shape, axis), INT32, axis=axis)
    found = (size - 1 - found if select_last_index else found).cast(INT64)
    return found.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :]) if keepdims else found


@translates("ArgMin")
def arg_min(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return arg_max(-x if x.is_float else ~x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


def _running(combine: Callable[[Value, Value], Value], neutral: int) -> Translator:
    def translate(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        """Each step doubles the number of terms that a total covers."""
        along = x.axis(integer(axis))
        size = x.shape[along]

        def shifted(totals: Value, distance: int) -> Value:
            distance = minimum(distance, size)
            width = (0, distance) if reverse else (distance, 0)
            longer = totals.pad([width if other == along else (0, 0) for other in range(x.rank)], neutral)
            return longer.part(along, Span(distance if reverse else 0, size))

        totals = shifted(x, 1) if exclusive and x.size else x
        for power in range(max(upper_bound(size) - 1, 0).bit_length()):
            totals = combine(totals, shifted(totals, 1 << power))
        return totals

    return translate


TRANSLATORS |= {"CumSum": _running(Value.__add__, 0), "CumProd": _running(Value.__mul__, 1)}
