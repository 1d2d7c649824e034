"""Operands that the host must know, such as shapes, bounds and axes."""

from collections.abc import Sequence

from vkaccel.formats.onnx.values import Value
from vkaccel.graph.dtypes import INT64


def sizes_in(given: Value | Sequence[int]) -> list[int]:
    """The elements of what is an input in some opsets and an attribute in others. They may be Symbolic."""
    if not isinstance(given, Value):
        return list(given)
    x = given.on_host()
    x = x.cast(INT64) if x.is_float else x
    return list(map(int, x.needed().flat) if x.sizes is None else x.sizes.flat)


def size_in(given: Value | int) -> int:
    (size,) = sizes_in(given) if isinstance(given, Value) else [given]
    return size


def integers(given: Value | Sequence[int]) -> list[int]:
    """As `sizes_in`, for what cannot be Symbolic, such as axes."""
    return list(map(int, sizes_in(given)))


def integer(given: Value | int) -> int:
    return int(size_in(given))
