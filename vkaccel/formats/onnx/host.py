"""Shape arithmetic, which is worked out on the host: the operators that it may use, on small arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import Array

MOST_ELEMENTS = 4096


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
