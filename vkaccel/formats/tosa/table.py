"""Flatbuffer tables, read with the bounds checks that the `flatbuffers` runtime leaves out."""

import struct
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers.number_types import UOffsetTFlags

from vkaccel.errors import UnsupportedError
from vkaccel.plan.specs import Array

# The runtime reports a number that is out of range as a TypeError.
DAMAGE = (struct.error, ValueError, TypeError)


# Parts of a file may be shared, but all that is read of it may be only this many times its size.
_MOST_GROWTH, _TABLE_BYTES = 16, 32


class Allowance:
    def __init__(self, data: memoryview) -> None:
        self._left = _MOST_GROWTH * len(data) + 2**20

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise UnsupportedError(f"the file uses its parts so often that it grows over {_MOST_GROWTH} times")


class Table:
    """Whatever lies outside the file raises one of DAMAGE."""

    def __init__(self, data: memoryview, allowance: Allowance, pointer_at: int = 0) -> None:
        self._data, self._allowance = data, allowance
        allowance.spend(_TABLE_BYTES)
        self._table = flatbuffers.table.Table(data, 0)
        self._table.Pos = self._table.Indirect(pointer_at)

    def scalar(self, slot: int, flags: Any, default: int = 0) -> int:
        at = self._field(slot)
        return default if at is None else int(self._table.Get(flags, at))

    def vector(self, slot: int, dtype: str) -> Array:
        start, count = self._vector_at(self._field(slot), np.dtype(dtype).itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def string(self, slot: int) -> str:
        return self._string_at(self._field(slot))

    def strings(self, slot: int) -> tuple[str, ...]:
        return tuple(self._string_at(at) for at in self._pointers(slot))

    def table(self, slot: int) -> "Table | None":
        at = self._field(slot)
        return None if at is None else Table(self._data, self._allowance, at)

    def tables(self, slot: int) -> list["Table"]:
        return [Table(self._data, self._allowance, at) for at in self._pointers(slot)]

    def count(self, slot: int) -> int:
        return len(self._pointers(slot))

    def _field(self, slot: int) -> int | None:
        if self._table.Get(flatbuffers.number_types.SOffsetTFlags, self._table.Pos) > self._table.Pos:
            raise ValueError("a table's layout lies before the start of the file")
        offset: int = self._table.Offset(4 + 2 * slot)
        return self._table.Pos + offset if offset else None

    def _vector_at(self, pointer_at: int | None, item_size: int) -> tuple[int, int]:
        if pointer_at is None:
            return 0, 0
        at = self._table.Indirect(pointer_at)
        count = self._table.Get(UOffsetTFlags, at)
        if at + 4 + count * item_size > len(self._data):
            raise ValueError("a list runs past the end of the file")
        self._allowance.spend(count * item_size)
        return at + 4, count

    def _string_at(self, pointer_at: int | None) -> str:
        start, length = self._vector_at(pointer_at, 1)
        return str(self._data[start : start + length], "utf-8")

    def _pointers(self, slot: int) -> range:
        start, count = self._vector_at(self._field(slot), 4)
        return range(start, start + 4 * count, 4)
