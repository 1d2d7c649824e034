"""Shape arithmetic, which is worked out on the host: the operators that it may use, on small arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import Array

MOST_ELEMENTS = 4096


def _divided(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "BITWISE_AND": np.bitwise_and,
    "BITWISE_OR": np.bitwise_or,
    "BITWISE_XOR": np.bitwise_xor,
    "CEIL": np.ceil,
    "CONVERT": lambda x: x.astype(np.float32) if x.dtype.kind == "V" else x,
    "DIV": _divided,
    "EQUAL": np.equal,
    "FLOOR": np.floor,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEGATE": np.negative,
    "RECIPROCAL": np.reciprocal,
    "REMAINDER": np.fmod,
    "ROUND": np.rint,
    "SELECT": np.where,
    "SQRT": np.sqrt,
    "SUB": np.subtract,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {"MAX": np.max, "MIN": np.min, "PRODUCT": np.prod, "SUM": np.sum}
