"""Turns what callers pass into arrays of a wanted dtype and shape, or says why it cannot."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vkaccel.errors import InputError
from vkaccel.graph.dtypes import ALL, FLOATS, FP32, REALS
from vkaccel.graph.ir import ANY_AXES
from vkaccel.plan.specs import Array, DType, Shape


def as_shape(shape: Iterable[int] | int) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
    except TypeError as error:
        raise InputError(f"a shape is a sequence of integers, not {shape!r}") from error
    if any(size < 0 for size in sizes):
        raise InputError(f"shape {list(sizes)} has a negative size")
    return sizes


def as_array(value: Any, what: str) -> Array:
    """`value` as an array of real numbers, copied only if it is not one already."""
    if type(value).__name__ == "MaskedArray" and value.mask.any():
        raise InputError(f"{what} has masked elements; give them values with .filled()")
    try:
        only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array: Array = np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype not in ALL:
        raise InputError(f"{what} holds {array.dtype} values; pass an array of real numbers")
    return array


def converted(value: Any, dtype: DType, what: str) -> Array:
    """`value` as `dtype`, provided that every element survives. Floats may round, but not overflow."""
    array = as_array(value, what)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        # The ml_dtypes types do not all convert to each other, and each fits float32 exactly.
        source = array.astype(np.float32) if array.dtype.itemsize < 4 and array.dtype.kind != "f" else array
        result = source.astype(dtype)
        if dtype in FLOATS and (array.dtype.kind == "f" or array.dtype in FLOATS):
            lost = np.isfinite(source) & ~np.isfinite(result) | np.isinf(source) & np.isnan(result)
        else:
            # A round trip alone misses a wrap between signed and unsigned, and a comparison alone a rounded integer.
            lost = (result.astype(source.dtype) != source) | (result.astype(np.float64) != source.astype(np.float64))
    if lost.any():
        raise InputError(
            f"{what} is {array.dtype}, and its value {array[lost].flat[0]} does not fit {dtype}; pass {dtype} values"
        )
    return result


def as_reals(value: Any, what: str) -> Array:
    """FP16 and BF16 stay as they are, and other numbers become FP32."""
    array = as_array(value, what)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return converted(array, native if native in REALS else FP32, what)


def fits(shape: Shape, declared: Sequence[int | str]) -> bool:
    if shape == declared or declared == ANY_AXES:
        return True
    pairs = zip(shape, declared, strict=True)
    return len(shape) == len(declared) and all(size == wanted or isinstance(wanted, str) for size, wanted in pairs)


def conformed(value: Any, shape: Shape, dtype: DType, what: str) -> Array:
    array = converted(value, dtype, what)
    if not fits(array.shape, shape):
        raise wrong_shape(what, array.shape, shape)
    return array


def wrong_shape(what: str, found: Shape, wanted: Shape) -> InputError:
    return InputError(f"{what} has shape {list(found)}; pass shape {list(wanted)}")
