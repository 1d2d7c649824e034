"""Takes the large tensors out of an ONNX file before protobuf parses it, since parsing copies every byte.

Each is left where it lies, and its TensorProto says where that is, as it would for external data.
"""

from collections.abc import Iterator
from typing import Any

OFFSET_KEY, LENGTH_KEY = "vkaccel.offset", "vkaccel.length"

# For each message on the way to a tensor: the fields to look into, by number, with their messages.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {4: "values", 9: "values"},  # packed float_data has the bytes of raw_data
}
_EXTERNAL_DATA, _LENGTH_DELIMITED = 13, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
# A smaller field is not worth looking into.
_LARGE_BYTES = 2**14
# No real model comes near these. Past them, protobuf gets the rest as it is.
_MOST_FIELDS, _MOST_DEPTH = 10**6, 100


def without_large_tensors(data: memoryview) -> bytes:
    """Raises ValueError or IndexError if the file is damaged."""
    return _Skimmer(data).message("model", 0, len(data), 0)


class _Skimmer:
    def __init__(self, data: memoryview) -> None:
        self._data, self._fields_left = data, _MOST_FIELDS

    def message(self, kind: str, start: int, end: int, depth: int) -> bytes:
        parts, copied = list[Any](), start
        for number, tag_at, first, last in self._large_fields(start, end) if depth < _MOST_DEPTH else ():
            if (inner := _ROUTES[kind].get(number)) == "values":
                entries = (_entry(OFFSET_KEY, first), _entry(LENGTH_KEY, last - first))
                replacement = b"".join(_field(_EXTERNAL_DATA, entry) for entry in entries)
            elif inner is not None:
                replacement = _field(number, self.message(inner, first, last, depth + 1))
            else:
                continue
            parts += [self._data[copied:tag_at], replacement]
            copied = last
        return b"".join([*parts, self._data[copied:end]])

    def _large_fields(self, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """The number of each, where its tag starts, and where its contents start and end."""
        while at < end and self._fields_left > 0:
            self._fields_left -= 1
            tag_at = at
            tag, at = self._varint(at)
            number, wire_type = divmod(tag, 8)
            if wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            elif wire_type == 0:
                _, at = self._varint(at)
            elif wire_type == _LENGTH_DELIMITED:
                length, first = self._varint(at)
                if (at := first + length) > end:
                    raise ValueError("a field runs past the end of its message")
                if length > _LARGE_BYTES:
                    yield number, tag_at, first, at
            else:
                return

    def _varint(self, at: int) -> tuple[int, int]:
        value = 0
        for place in range(10):
            byte = self._data[at + place]
            value |= (byte & 127) << (7 * place)
            if byte < 128:
                return value, at + place + 1
        raise ValueError("a number has more than ten bytes")


def _entry(key: str, number: int) -> bytes:
    return _field(1, key.encode()) + _field(2, str(number).encode())


def _field(number: int, contents: bytes) -> bytes:
    return _as_varint(8 * number + _LENGTH_DELIMITED) + _as_varint(len(contents)) + contents


def _as_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _as_varint(value >> 7)
