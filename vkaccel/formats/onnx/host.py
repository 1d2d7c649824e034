"""Shape arithmetic, which is worked out on the host: the operators that it may use, on small arrays.

An array of sizes has dtype object. Its elements are ints or Symbolic, and a float among them is its bits.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import BOOL, FP32, INT32, INT64
from vkaccel.plan.evaluation import elements_of
from vkaccel.plan.sizes import computed, is_static, maximum, minimum
from vkaccel.plan.specs import Array, DType

MOST_ELEMENTS = 4096
# Every run works out an array of sizes anew, so only one as short as a shape is worth it.
MOST_SIZES = 32
FP64: DType = np.dtype(np.float64)
SIZE_TYPES = (INT32, INT64, FP32, FP64)


def _divided(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divided_by_nonzero(a: Array, b: Array) -> Any:
    if not b.all():
        raise ZeroDivisionError
    return _divided(a, b)


def put(rows: Array, offsets: Array, updates: Array) -> Array:
    result = rows.copy()
    result[0, offsets[0]] = updates[0]
    return result


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "BITWISE_AND": np.bitwise_and,
    "BITWISE_OR": np.bitwise_or,
    "BITWISE_XOR": np.bitwise_xor,
    "CEIL": np.ceil,
    "CONVERT": lambda x: x.astype(np.float32) if x.dtype.kind == "V" else x,
    "COS": np.cos,
    "DIV": _divided,
    "EQUAL": np.equal,
    "EXP": np.exp,
    "FLOOR": np.floor,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "INTDIV": _divided_by_nonzero,
    "LOG": np.log,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEGATE": np.negative,
    "POW": np.power,
    "RECIPROCAL": np.reciprocal,
    "REMAINDER": np.fmod,
    "ROUND": np.rint,
    "SELECT": np.where,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SUB": np.subtract,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {"MAX": np.max, "MIN": np.min, "PRODUCT": np.prod, "SUM": np.sum}

_MOVES = {"CONCAT", "RESHAPE", "STRIDED_SLICE", "TILE"}
# On integers, these give expressions that can be compared and simplified.
_ALGEBRA: dict[str, Callable[..., int]] = {
    "ADD": operator.add,
    "CONVERT": lambda x: x,
    "EQUAL": operator.eq,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "MAXIMUM": maximum,
    "MINIMUM": minimum,
    "MUL": operator.mul,
    "SUB": operator.sub,
    "DIV": operator.floordiv,
    "INTDIV": operator.floordiv,
}


def as_sizes(values: Array) -> Array:
    return np.array(elements_of(values), object).reshape(values.shape)


def from_sizes(sizes: Array, dtype: DType) -> Array:
    """It guards the value of each."""
    whole = np.array(list(map(int, sizes.flat)), INT64).reshape(sizes.shape)
    return whole.astype(dtype) if dtype.kind in "biu" else whole.astype(f"i{dtype.itemsize}").view(dtype)


def on_sizes(
    kind: str, function: Callable[..., Any], operands: Sequence[Array], dtypes: tuple[DType, ...], dtype: DType
) -> Array | None:
    """An operator's result on arrays of sizes, or None if it is left to the device. `function` is NumPy's."""
    if dtype not in (*SIZE_TYPES, BOOL):
        return None
    if kind in _MOVES or (kind.startswith("REDUCE_") and dtype == INT64):
        return np.asarray(function(*operands), object)
    if kind in ("SELECT", "TAKE"):
        chooser, arrays = int(kind == "TAKE"), list(operands)
        if not is_static(*arrays[chooser].flat):
            return None
        arrays[chooser] = from_sizes(arrays[chooser], dtypes[chooser])
        return np.asarray(function(*arrays), object)
    if kind not in ELEMENTWISE:
        return None
    return np.asarray(np.frompyfunc(partial(_element, kind, dtypes, dtype), len(operands), 1)(*operands), object)


def _element(kind: str, dtypes: tuple[DType, ...], dtype: DType, *operands: int) -> int:
    divides = kind in ("DIV", "INTDIV")
    is_algebra = kind in _ALGEBRA and dtype.kind != "f" and all(each in (INT32, INT64) for each in dtypes)
    if kind == "INTDIV" and operands[1] == 0:
        raise ZeroDivisionError
    # Python rounds a quotient down and never wraps, so other cases go through NumPy.
    if is_algebra and not (divides and (operands[0] < 0 or operands[1] <= 0)):
        result = _ALGEBRA[kind](*operands)
        if dtype == BOOL:
            return int(bool(result))
        if np.iinfo(dtype).min <= result <= np.iinfo(dtype).max:
            return result
    result = computed(_through_numpy, kind, dtypes, dtype, *operands)
    return int(result) if dtype == BOOL else result


def _through_numpy(kind: str, dtypes: tuple[DType, ...], dtype: DType, *operands: int) -> int:
    arrays = (from_sizes(np.array(x, object), own) for x, own in zip(operands, dtypes, strict=True))
    with np.errstate(all="ignore"):
        return elements_of(np.asarray(ELEMENTWISE[kind](*arrays)).astype(dtype))[0]
