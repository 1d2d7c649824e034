"""Tensors with NumPy's manners, whose operations write a Graph. Operators are translated in terms of these.

Small values that are known are worked out at once, and so are empty ones. A transposition is put off for as long as
what follows can work on the axes as they lie. That is how a network in NCHW comes to run wholly in NHWC.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx import host
from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import BOOL, FLOATS, INT64, STORABLE, UINT64, Array, DType, Shape
from vkaccel.graph.ir import NeedsValues, TensorSpec

MAX_RANK, MAX_ELEMENTS = 16, 2**31 - 1
MAX_POSITIONS = 2**24  # in a table of indices that the host makes

current_draft: ContextVar[Draft] = ContextVar("current_draft")

Operand: TypeAlias = "Value | float"


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    shape: Shape
    dtype: DType
    known: Array | None = None
    stored: TensorSpec | None = None  # unless it is known
    order: tuple[int, ...] | None = None  # the axis of `stored` that each axis is, unless they are the same
    origins: frozenset[TensorSpec] | None = None  # the inputs whose values would make it known, if any would
    declared: DType | None = None  # the narrower type that the model gives it, if it is kept in FP32; see precision.py

    @staticmethod
    def of(values: Any, dtype: DType | None = None) -> "Value":
        array = np.asarray(values, dtype)
        return Value(array.shape, array.dtype, array, origins=frozenset())

    @staticmethod
    def held_in(spec: TensorSpec, origins: frozenset[TensorSpec] | None = None) -> "Value":
        return Value(spec.shape, spec.dtype, None, spec, None, origins) if spec.size else Value.of(np.zeros(*spec[1:]))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS or self.dtype.kind == "f"

    def needed(self) -> Array:
        """Its values, for a shape or an axis."""
        if self.known is not None:
            return self.known
        if self.origins:
            raise NeedsValues(frozenset(spec.name for spec in self.origins))
        _refuse_division_by_zero()
        raise UnsupportedError("a shape or an axis depends on values that only the device computes")

    def number(self) -> float | None:
        """Its value, if it is known and all of one."""
        if self.known is None or not 0 < self.size <= host.MOST_ELEMENTS or (self.known != self.known.flat[0]).any():
            return None
        return float(self.known.flat[0])

    def spec(self) -> TensorSpec:
        """A tensor of the Graph that holds it."""
        draft = current_draft.get()
        if self.stored is None:
            assert self.known is not None
            return draft.constant(self.known if self.dtype in STORABLE else _refuse(self.dtype))
        return (
            self.stored
            if self.order is None
            else draft.add("TRANSPOSE", [self.stored], self.shape, self.dtype, perms=self.order)
        )

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"axis is {axis}, but the tensor has shape {list(self.shape)}")
        return axis % self.rank

    def lying(self) -> tuple["Value", Sequence[int]]:
        """The value with its axes as they lie, and the transposition that gives it back."""
        return self.transpose(inverse(order := self.order or range(self.rank))), order

    def transpose(self, axes: Sequence[int]) -> "Value":
        if sorted(axes) != list(range(self.rank)):
            raise ValueError(f"{list(axes)} does not name each axis of {list(self.shape)} once")
        if list(axes) == sorted(axes):
            return self
        if self.known is not None and self.size <= host.MOST_ELEMENTS:
            return Value.of(self.known.transpose(axes))
        order = tuple((self.order or range(self.rank))[axis] for axis in axes)
        shape, stored = tuple(self.shape[axis] for axis in axes), self.stored or self.spec()
        return Value(shape, self.dtype, None, stored, None if list(order) == sorted(order) else order, self.origins)

    def moveaxis(self, source: int, target: int) -> "Value":
        axes = [axis for axis in range(self.rank) if axis != self.axis(source)]
        axes.insert(self.axis(target), self.axis(source))
        return self.transpose(axes)

    def reshape(self, *shape: int) -> "Value":
        if shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"a tensor of shape {list(self.shape)} cannot take shape {list(shape)}")
        if shape == self.shape:
            return self
        return emit("RESHAPE", [self], shape, self.dtype, lambda x: x.reshape(shape), settings=[shape])

    def along(self, axis: int, rank: int) -> "Value":
        """A vector, shaped to broadcast along one axis of a tensor."""
        return self.reshape(self.size, *[1] * (rank - 1 - axis % rank)) if rank else self.reshape()

    def expand(self, shape: Sequence[int]) -> "Value":
        shape = np.broadcast_shapes(self.shape, tuple(shape))
        x = self.reshape(*[1] * (len(shape) - self.rank), *self.shape)
        return x.tile([full if size == 1 else 1 for size, full in zip(x.shape, shape, strict=True)])

    def tile(self, counts: Sequence[int]) -> "Value":
        shape = tuple(size * count for size, count in zip(self.shape, counts, strict=True))
        if shape == self.shape:
            return self
        return emit("TILE", [self], shape, self.dtype, lambda x: np.tile(x, counts), settings=[counts])

    def part(self, axis: int, span: range) -> "Value":
        axis, (x, order) = self.axis(axis), self.lying()
        if span == range(self.shape[axis]):
            return self
        if span and not 0 <= min(span[0], span[-1]) <= max(span[0], span[-1]) < self.shape[axis]:
            raise ValueError(f"axis {axis} of shape {list(self.shape)} has no elements {span[0]} to {span[-1]}")
        span = span if len(span) > 1 else range(span.start, span.start + len(span))
        box = tuple(span if own == order[axis] else range(size) for own, size in enumerate(x.shape))
        shape = tuple(map(len, box))
        return emit("STRIDED_SLICE", [x], shape, x.dtype, lambda a: a.take(span, order[axis]), box=box).transpose(order)

    def at(self, axis: int, index: int) -> "Value":
        return self.part(axis, range(index, index + 1)).reshape(*without(self.shape, self.axis(axis)))

    def pad(self, widths: Sequence[tuple[int, int]], fill: float = 0) -> "Value":
        """A negative width cuts."""
        x, added = self, []
        for axis, (size, (before, after)) in enumerate(zip(self.shape, widths, strict=True)):
            if (total := before + size + after) < 0:
                raise ValueError(f"pads of {before} and {after} cut off more than {size} elements")
            x, before = x.part(axis, range(max(-before, 0), size + min(after, 0))), min(max(before, 0), total)
            added.append((before, total - before - x.shape[axis]))
        x, order = x.lying()
        widths = [added[axis] for axis in inverse(order)]
        shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        if x.size == 0 or shape == x.shape:
            return (x if shape == x.shape else full(shape, fill, x.dtype)).transpose(order)
        settings: list[Any] = [[count for width in widths for count in width], np.array([fill], x.dtype)]
        padded = emit("PAD", [x], shape, x.dtype, lambda a: np.pad(a, widths, constant_values=fill), settings=settings)
        return padded.transpose(order)

    def cast(self, dtype: DType) -> "Value":
        return self if dtype == self.dtype else elementwise("CONVERT", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> "Value":
        if dtype.itemsize != self.dtype.itemsize:
            raise ValueError(f"{self.dtype} and {dtype} differ in size")
        return emit("BITCAST", [self], self.shape, dtype, lambda x: x.view(dtype))

    def reduce(self, kind: str, axes: Iterable[int], keep: bool = True) -> "Value":
        """`kind` is SUM, PRODUCT, MAX or MIN."""
        axes, (x, order) = set(map(self.axis, axes)), self.lying()
        if self.dtype == UINT64 and kind in ("MAX", "MIN"):  # with the top bit turned over, they are in signed order
            return (self ^ 2**63).cast(INT64).reduce(kind, axes, keep).cast(UINT64) ^ 2**63
        left = sorted(order[axis] for axis in axes if self.shape[axis] != 1)
        while left:  # neighbouring axes go together
            first = last = left.pop()
            while left and left[-1] == first - 1:
                first = left.pop()
            before, after = x.shape[:first], x.shape[last + 1 :]
            x = _reduced(x.reshape(*before, math.prod(x.shape[first : last + 1]), *after), kind, first)
            x = x.reshape(*before, *[1] * (last + 1 - first), *after)
        x = x.transpose(order)
        return x if keep else x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in axes))

    def apply(self, kind: str) -> "Value":
        return elementwise(kind, self)

    def equals(self, other: Operand) -> "Value":
        return elementwise("EQUAL", self, other, dtype=BOOL)

    def maximum(self, other: Operand) -> "Value":
        return elementwise("MAXIMUM", self, other)

    def minimum(self, other: Operand) -> "Value":
        return elementwise("MINIMUM", self, other)

    def where(self, when_true: Operand, when_false: Operand) -> "Value":
        if (truth := self.number()) is not None and isinstance(chosen := when_true if truth else when_false, Value):
            return chosen.expand(
                np.broadcast_shapes(*(x.shape for x in (self, when_true, when_false) if isinstance(x, Value)))
            )
        return elementwise("SELECT", self, when_true, when_false)

    def __abs__(self) -> "Value":
        return self.apply("ABS") if self.is_float else self if self.dtype.kind == "u" else self.maximum(-self)

    def __neg__(self) -> "Value":
        if not self.is_float:
            return 0 - self
        return emit("NEGATE", [self], self.shape, self.dtype, np.negative, settings=[np.zeros(1, self.dtype)] * 2)

    def __invert__(self) -> "Value":
        return self ^ Value.of(~np.zeros((), self.dtype))

    def __add__(self, other: Operand) -> "Value":
        return elementwise("ADD", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return elementwise("SUB", self, other)

    def __rsub__(self, other: float) -> "Value":
        return elementwise("SUB", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self if not isinstance(other, Value) and other == 1 else elementwise("MUL", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return elementwise("DIV", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return elementwise("DIV", other, self)

    def __and__(self, other: Operand) -> "Value":
        return elementwise("BITWISE_AND", self, other)

    def __or__(self, other: Operand) -> "Value":
        return elementwise("BITWISE_OR", self, other)

    def __xor__(self, other: Operand) -> "Value":
        return elementwise("BITWISE_XOR", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return elementwise("GREATER", self, other, dtype=BOOL)

    def __ge__(self, other: Operand) -> "Value":
        return elementwise("GREATER_EQUAL", self, other, dtype=BOOL)

    def __lt__(self, other: Operand) -> "Value":
        return elementwise("GREATER", other, self, dtype=BOOL)

    def __le__(self, other: Operand) -> "Value":
        return elementwise("GREATER_EQUAL", other, self, dtype=BOOL)

    __radd__, __rmul__ = __add__, __mul__


def emit(
    kind: str,
    operands: Sequence[Value],
    shape: Shape,
    dtype: DType,
    on_host: Callable[..., Any] | None = None,
    *,
    settings: Sequence[Sequence[int] | Array] = (),
    **attributes: Any,
) -> Value:
    """Adds an operator, unless its result is empty or can be had from `on_host`. `settings` are its last operands."""
    size, origins = math.prod(shape), None
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor has shape {list(shape)}; the limits are {MAX_RANK} axes and 2**31 elements")
    if size == 0:
        return Value.of(np.zeros(shape, dtype))
    # What is known in float64 has nowhere else to go.
    most = host.MOST_ELEMENTS if all(x.dtype in STORABLE for x in operands) and dtype in STORABLE else MAX_POSITIONS
    if on_host is not None and size <= most:
        if all(x.known is not None for x in operands):
            # A division by zero is left to the device, since it is an error only of a run that reaches it.
            with np.errstate(all="ignore"), suppress(ZeroDivisionError):
                return Value.of(np.asarray(on_host(*(x.known for x in operands))).astype(dtype, copy=False))
        elif all(x.origins is not None for x in operands):
            origins = frozenset[TensorSpec]().union(*(x.origins or () for x in operands))
    draft = current_draft.get()
    specs = [x.spec() for x in operands]
    specs += [draft.constant(x if isinstance(x, np.ndarray) else np.array(x, INT64)) for x in settings]
    spec = draft.add(kind, specs, shape, dtype if dtype in STORABLE else _refuse(dtype), **attributes)
    return Value(shape, dtype, None, spec, None, origins)


def elementwise(kind: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """Plain numbers take the dtype of the last Value. The operands follow the order in which the largest one lies."""
    element = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
    with np.errstate(over="ignore"):
        values = [x if isinstance(x, Value) else Value.of(x, element) for x in operands]
    shape = max((x.shape for x in values), key=len)
    if any(x.shape not in (shape, ()) for x in values):
        shape = np.broadcast_shapes(*(x.shape for x in values))
    lead = max(values, key=lambda x: (x.size, x.order is not None))
    if lead.order is not None and lead.rank == len(shape):
        lined_up = [x.reshape(*[1] * (lead.rank - x.rank), *x.shape) if x.shape else x for x in values]
        lying = [x.transpose(inverse(lead.order)) if x.shape else x for x in lined_up]
        lying = [x if x.order is None else Value.held_in(x.spec(), x.origins) for x in lying]
        return elementwise(kind, *lying, dtype=dtype).transpose(lead.order)
    settings = [np.zeros(1, np.int8)] * (kind == "MUL")
    return emit(kind, values, shape, dtype or element, host.ELEMENTWISE.get(kind), settings=settings)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, axis = parts[0], parts[0].axis(axis)
    if any(x.rank != first.rank or without(x.shape, axis) != without(first.shape, axis) for x in parts):
        raise ValueError(f"shapes may differ only along axis {axis}, but are {[list(x.shape) for x in parts]}")
    parts = [x for x in parts if x.shape[axis]] or [first]
    if len(parts) == 1:
        return parts[0]
    order = parts[0].order if all(x.order == parts[0].order for x in parts) else None
    if order is not None:
        return concat([x.lying()[0] for x in parts], order[axis]).transpose(order)
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
    return emit("CONCAT", parts, shape, first.dtype, lambda *arrays: np.concatenate(arrays, axis), axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    axis %= parts[0].rank + 1
    return concat([x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts], axis)


def full(shape: Sequence[int], fill: float, dtype: DType) -> Value:
    return Value.of(fill, dtype).expand(shape)


def check_table(entries: int) -> None:
    if entries > MAX_POSITIONS:
        raise UnsupportedError(f"it needs a table of {entries:,} positions, and the limit is {MAX_POSITIONS:,}")


def positions(count: int, dtype: DType = INT64) -> Value:
    check_table(count)
    return Value.of(np.arange(count, dtype=dtype))


def extremes(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS or dtype.kind == "f":
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))


def integers(given: "Value | Sequence[int]") -> list[int]:
    """Of what is an input in some opsets and an attribute in others."""
    return list(map(int, given.needed().reshape(-1).tolist() if isinstance(given, Value) else given))


def integer(given: "Value | int") -> int:
    return int(given.needed().item()) if isinstance(given, Value) else given


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _reduced(x: Value, kind: str, axis: int) -> Value:
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if x.size == 0:
        return full(
            shape, dict(zip(("MAX", "MIN", "SUM", "PRODUCT"), (*extremes(x.dtype), 0, 1), strict=True))[kind], x.dtype
        )
    on_host = (lambda a: host.REDUCTIONS[kind](a, axis, keepdims=True)) if x.size <= host.MOST_ELEMENTS else None
    return emit(f"REDUCE_{kind}", [x], shape, x.dtype, on_host, axis=axis)


def _refuse_division_by_zero() -> None:
    """Such a division has no result on the host, so it is the likely reason why a shape is not known."""
    draft = current_draft.get()
    for operator in draft.operators:
        if operator.kind == "INTDIV" and not np.all(draft.constants.get(operator.inputs[1], 1)):
            raise ZeroDivisionError(f"a shape or an axis is unknown after an integer division by zero in {operator}")


def _refuse(dtype: DType) -> Any:
    raise UnsupportedError(f"the device cannot compute in {dtype}" + "; use float32" * (dtype.kind == "f"))
