"""TOSA's element types, as NumPy dtypes."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from vkaccel.errors import InputError
from vkaccel.plan.specs import Array, DType

BOOL: DType = np.dtype(np.bool_)
INT4: DType = np.dtype(ml_dtypes.int4)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT48: DType = np.dtype(np.int64)
FP8E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FP8E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FP16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
FP32: DType = np.dtype(np.float32)

# No TOSA tensor has these. ONNX tensors do, and kernels see a tensor as such to move its bits.
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
INT64 = INT48  # on the device it has all 64 bits

INTEGERS = (INT4, INT8, INT16, INT32, INT48)
REALS = (FP16, BF16, FP32)
FLOATS = (FP8E4M3, FP8E5M2, *REALS)
ALL = (BOOL, *INTEGERS, *FLOATS)  # of TOSA
STORABLE = (*ALL, UINT8, UINT16, UINT32, UINT64)


def as_dtype(wanted: DTypeLike, allowed: tuple[DType, ...] = ALL) -> DType:
    """The element type that `wanted` names, in the machine's byte order."""
    try:
        dtype = np.dtype(wanted)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted!r} is not a dtype; use one of {names(allowed)}") from error
    if not dtype.isnative:
        dtype = dtype.newbyteorder()
    if dtype not in allowed:
        raise InputError(f"tensors cannot hold {dtype}; use one of {names(allowed)}")
    return allowed[allowed.index(dtype)]  # an equal dtype may not count as built in


def dtype_for(array: Array, allowed: tuple[DType, ...] = ALL) -> DType:
    """The element type that stores an array when the caller names none. Python's floats become float32."""
    return FP32 if array.dtype.kind == "f" and array.dtype.itemsize > 4 else as_dtype(array.dtype, allowed)


def is_wide(dtype: DType) -> bool:
    """Whether arithmetic on it takes more than a signed integer of 32 bits."""
    return dtype in (INT64, UINT32, UINT64)


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def names(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(map(str, dtypes))
