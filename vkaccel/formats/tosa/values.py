"""Tensor values as TOSA files hold them: little-endian, INT4 two to a byte, INT48 in six bytes."""

import math

import numpy as np

from vkaccel.graph.dtypes import BOOL, INT4, INT48
from vkaccel.plan.specs import Array, DType, Shape


def encoded_size(shape: Shape, dtype: DType) -> int:
    bits = {INT4: 4, INT48: 48}.get(dtype, 8 * dtype.itemsize)
    return (math.prod(shape) * bits + 7) // 8


def decode(raw: Array, shape: Shape, dtype: DType) -> Array:
    """Ignores bytes past those that the shape needs, since writers pad."""
    raw = raw[: encoded_size(shape, dtype)]
    if dtype == INT4:
        nibbles: Array = np.stack([raw << 4, raw], axis=1).view(np.int8) >> 4
        return nibbles.ravel()[: math.prod(shape)].astype(INT4).reshape(shape)
    if dtype == INT48:
        extended: Array = np.pad(raw.reshape(-1, 6), ((0, 0), (2, 0))).view(np.int64) >> 16
        return extended.reshape(shape)
    return (raw != 0 if dtype == BOOL else raw.view(dtype)).reshape(shape)


def encode(values: Array) -> Array:
    flat = np.ascontiguousarray(values).ravel()
    if flat.dtype == INT4:
        nibbles = np.pad(flat.astype(np.int8), (0, flat.size % 2)).view(np.uint8) & 15
        return (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8)
    if flat.dtype == INT48:
        return flat.view(np.uint8).reshape(-1, 8)[:, :6].ravel()
    return flat.view(np.uint8)
