"""Tensors with NumPy's manners, whose operations write a Graph. Operators are translated in terms of these.

Small values that are known are worked out at once, and so are empty ones. A transposition is put off for as long as
what follows can work on the physical layout. That is how a network in NCHW comes to run wholly in NHWC.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from vkaccel.errors import TooLargeError, UnsupportedError
from vkaccel.formats.onnx import host
from vkaccel.formats.onnx.context import current_import
from vkaccel.graph.dtypes import BOOL, FLOATS, INT64, STORABLE, UINT64
from vkaccel.plan.sizes import Span, broadcast_shapes, clipped, hint, is_static, same, same_shape, sizes_of, span
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec
from vkaccel.plan.symbolic import NeedsExactSizes, Symbolic

MAX_RANK, MAX_ELEMENTS = 16, 2**31 - 1
# Longer ranges are made on the device, and so cannot be float64.
MOST_HOST_POSITIONS = 2**24
_LONGEST_RECIPE = 32

Operand: TypeAlias = "Value | float"


class _Recipe(NamedTuple):
    """How the host could work out a small value from its operands, should a size depend on it."""

    evaluate: Callable[[Sequence["Value"]], "Value | None"]
    operands: Sequence["Value"]
    length: int  # of the longest chain of recipes that ends in it
    is_switch: bool  # it comes only from inputs that are single integers or bools


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """It is `known`, or `sizes`, or `stored`."""

    shape: Shape
    dtype: DType
    known: Array | None = None
    stored: TensorSpec | None = None
    order: tuple[int, ...] | None = None  # the axis of `stored` that each axis is, unless they are the same
    sizes: Array | None = None  # its elements, if the host works them out in each run; see host.py
    recipe: _Recipe | None = None
    name: str | None = None  # of an initializer
    declared: DType | None = None  # the narrower type that the model gives it, if it is kept in FP32; see precision.py

    @staticmethod
    def of(values: Any, dtype: DType | None = None, name: str | None = None) -> "Value":
        array = np.asarray(values, dtype)
        return Value(array.shape, array.dtype, array, name=name)

    @staticmethod
    def of_sizes(sizes: Any, dtype: DType = INT64) -> "Value":
        array = np.array(sizes, object)
        if is_static(*array.flat) or dtype not in host.SIZE_TYPES:
            return Value.of(host.from_sizes(array, dtype))
        return Value(array.shape, dtype, sizes=array)

    @staticmethod
    def held_in(spec: TensorSpec) -> "Value":
        return Value.empty(*spec[1:]) if 0 in spec.shape else Value(spec.shape, spec.dtype, stored=spec)

    @staticmethod
    def empty(shape: Shape, dtype: DType) -> "Value":
        """It has no elements, though its other sizes may vary."""
        return Value(shape, dtype, np.zeros(tuple(map(hint, shape)), dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS or self.dtype.kind == "f"

    @property
    def is_on_host(self) -> bool:
        return self.stored is None

    @property
    def is_switch(self) -> bool:
        """Whether it follows from shapes and from inputs that are single integers or bools, like use_cache_branch."""
        if self.stored is None or self.recipe is not None:
            return self.recipe is None or self.recipe.is_switch
        return self.stored.name in current_import.get().inputs and same(self.size, 1) and not self.is_float

    def on_host(self) -> "Value":
        """The same value as `known` or `sizes`, for a shape or an axis. The host reads what it must."""
        if self.is_on_host:
            return self
        draft = current_import.get()
        draft.guesses += 1
        if self not in draft.on_host:
            found = self.recipe and self.recipe.evaluate([x.on_host() for x in self.recipe.operands])
            if found is None and self.size > host.MOST_ELEMENTS:
                raise ValueError(f"a shape or an axis cannot come from a tensor of {self.size:,} elements")
            if found is None:
                found = Value.of_sizes(np.array(draft.read(self.spec()), object).reshape(self.shape), self.dtype)
            draft.on_host[self] = found
        result: Value = draft.on_host[self]
        return result

    def needed(self) -> Array:
        """Its values, for what cannot be Symbolic. A plan then serves only these."""
        x = self.on_host()
        return np.asarray(x.known) if x.sizes is None else host.from_sizes(x.sizes, x.dtype)

    def number(self) -> float | None:
        """Its value, if it is known and all of one."""
        if self.known is None or not 0 < self.size <= host.MOST_ELEMENTS or (self.known != self.known.flat[0]).any():
            return None
        return float(self.known.flat[0])

    def spec(self) -> TensorSpec:
        """A tensor of the Graph that holds it."""
        draft = current_import.get()
        if self.stored is not None and self.order is not None:
            return draft.add("TRANSPOSE", [self.stored], self.shape, self.dtype, perms=self.order)
        if self.stored is not None:
            return self.stored
        _check_storable(self.dtype)
        if self.sizes is not None:
            return draft.sizes(list(self.sizes.flat), self.shape, self.dtype)
        return draft.constant(np.asarray(self.known), self.name)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"axis is {axis}, but the tensor has shape {list(self.shape)}")
        return axis % self.rank

    def physical(self) -> tuple["Value", Sequence[int]]:
        """The value in its physical layout, and the transposition that gives it back."""
        return self.transpose(inverse(order := self.order or range(self.rank))), order

    def transpose(self, axes: Sequence[int]) -> "Value":
        if sorted(axes) != list(range(self.rank)):
            raise ValueError(f"{list(axes)} does not name each axis of {list(self.shape)} once")
        if list(axes) == sorted(axes):
            return self
        shape = tuple(self.shape[axis] for axis in axes)
        if self.known is not None and self.size <= host.MOST_ELEMENTS:
            return Value(shape, self.dtype, self.known.transpose(axes))
        if self.sizes is not None:
            return Value(shape, self.dtype, sizes=self.sizes.transpose(axes))
        order = tuple((self.order or range(self.rank))[axis] for axis in axes)
        stored = self.stored or self.spec()
        return Value(shape, self.dtype, stored=stored, order=None if list(order) == sorted(order) else order)

    def moveaxis(self, source: int, target: int) -> "Value":
        axes = [axis for axis in range(self.rank) if axis != self.axis(source)]
        axes.insert(self.axis(target), self.axis(source))
        return self.transpose(axes)

    def reshape(self, *shape: int) -> "Value":
        if shape.count(-1) == 1 and 0 not in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or any(size < 0 for size in shape):
            raise ValueError(f"a tensor of shape {list(self.shape)} cannot take shape {list(shape)}")
        if same_shape(shape, self.shape):
            return self
        return emit("RESHAPE", [self], shape, self.dtype, lambda x: x.reshape(shape), settings=[shape])

    def along(self, axis: int, rank: int) -> "Value":
        """A vector, shaped to broadcast along one axis of a tensor."""
        return self.reshape(self.size, *[1] * (rank - 1 - axis % rank)) if rank else self.reshape()

    def expand(self, shape: Sequence[int]) -> "Value":
        shape = broadcast_shapes(self.shape, shape)
        x = self.reshape(*[1] * (len(shape) - self.rank), *self.shape)
        repeats = zip(x.shape, shape, strict=True)
        return x.tile([full if same(size, 1) or size != full else 1 for size, full in repeats])

    def tile(self, counts: Sequence[int]) -> "Value":
        shape = tuple(size * count for size, count in zip(self.shape, counts, strict=True))
        if same_shape(shape, self.shape):
            return self
        return emit("TILE", [self], shape, self.dtype, lambda x: np.tile(x, counts), settings=[counts])

    def part(self, axis: int, taken: Span) -> "Value":
        axis, (x, order) = self.axis(axis), self.physical()
        size = self.shape[axis]
        if same(taken.start, 0) and same(taken.size, size) and taken.step == 1:
            return self
        if taken.size and not all(0 <= end < size for end in (taken.start, taken.last)):
            raise ValueError(f"axis {axis} of shape {list(self.shape)} has no elements {taken.start} to {taken.last}")
        taken = Span(taken.start, 1) if same(taken.size, 1) else taken
        box = tuple(taken if own == order[axis] else span(size) for own, size in enumerate(x.shape))

        def on_host(values: Array) -> Array:
            return values.take(range(taken.start, taken.stop, taken.step), order[axis])

        fixed = is_static(taken.start)
        return emit("STRIDED_SLICE", [x], sizes_of(box), x.dtype, on_host if fixed else None, box=box).transpose(order)

    def at(self, axis: int, index: int) -> "Value":
        return self.part(axis, Span(index, 1)).reshape(*without(self.shape, self.axis(axis)))

    def flipped(self, axis: int) -> "Value":
        return self.part(axis, span(self.shape[axis]).reversed())

    def pad(self, widths: Sequence[tuple[int, int]], fill: float = 0) -> "Value":
        """A negative width cuts."""
        x, added = self, []
        for axis, (size, (before, after)) in enumerate(zip(self.shape, widths, strict=True)):
            if (total := before + size + after) < 0:
                raise ValueError(f"pads of {before} and {after} cut off more than {size} elements")
            first, cut = (0 if width >= 0 else -width for width in (before, after))
            x = x.part(axis, Span(first, clipped(size - first - cut, 0)))
            before = clipped(before, 0, total)
            added.append((before, total - before - x.shape[axis]))
        x, order = x.physical()
        widths = [added[axis] for axis in inverse(order)]
        shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
        if same_shape(shape, x.shape):
            return x.transpose(order)
        if x.size == 0:
            return full(shape, fill, x.dtype).transpose(order)
        counts = [count for width in widths for count in width]
        on_host = partial(np.pad, pad_width=widths, constant_values=fill) if is_static(*counts) else None
        return emit("PAD", [x], shape, x.dtype, on_host, settings=[counts, np.array([fill], x.dtype)]).transpose(order)

    def cast(self, dtype: DType) -> "Value":
        return self if dtype == self.dtype else elementwise("CONVERT", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> "Value":
        if dtype.itemsize != self.dtype.itemsize:
            raise ValueError(f"{self.dtype} and {dtype} differ in size")
        return emit("BITCAST", [self], self.shape, dtype, lambda x: x.view(dtype))

    def reduce(self, kind: str, axes: Iterable[int], keep: bool = True) -> "Value":
        """`kind` is SUM, PRODUCT, MAX or MIN."""
        axes, (x, order) = set(map(self.axis, axes)), self.physical()
        if self.dtype == UINT64 and kind in ("MAX", "MIN"):  # with the top bit turned over, they are in signed order
            return (self ^ 2**63).cast(INT64).reduce(kind, axes, keep).cast(UINT64) ^ 2**63
        left = sorted(order[axis] for axis in axes if not same(self.shape[axis], 1))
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
                broadcast_shapes(*(x.shape for x in (self, when_true, when_false) if isinstance(x, Value)))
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
        return self if isinstance(other, int | float) and other == 1 else elementwise("MUL", self, other)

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
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    draft, size = current_import.get(), math.prod(filter(None, shape))
    with draft.trace.checking_limits():
        if size > MAX_ELEMENTS:
            raise TooLargeError(f"a tensor has shape {list(shape)}, and the limit is 2**31 elements")
    if 0 in shape:
        return Value.empty(shape, dtype)
    recipe = None
    if on_host is not None and is_static(size, *(x.size for x in operands)):
        evaluate = partial(_evaluated, kind, on_host, size, dtype)
        if not all(x.is_on_host for x in operands):
            recipe = _recipe(kind, evaluate, operands, size)
        elif (found := evaluate(operands)) is not None:
            return found
    _check_storable(dtype)
    specs = [x.spec() for x in operands]
    specs += [draft.constant(x) if isinstance(x, np.ndarray) else draft.sizes(x) for x in settings]
    return Value(shape, dtype, stored=draft.add(kind, specs, shape, dtype, **attributes), recipe=recipe)


def _evaluated(
    kind: str, function: Callable[..., Any], size: int, dtype: DType, operands: Sequence[Value]
) -> Value | None:
    """The result on operands that the host has, unless it is left to the device."""
    dtypes = tuple(x.dtype for x in operands)
    # What is known in float64 has nowhere else to go.
    most = host.MOST_ELEMENTS if all(each in STORABLE for each in (*dtypes, dtype)) else MOST_HOST_POSITIONS
    # A division by zero is left to the device, since it is an error only of a run that reaches it.
    with np.errstate(all="ignore"), suppress(ZeroDivisionError):
        if size <= most and all(x.known is not None for x in operands):
            return Value.of(np.asarray(function(*(x.known for x in operands))).astype(dtype, copy=False))
        if all(each <= host.MOST_SIZES for each in (size, *(x.size for x in operands))):
            arrays = [host.as_sizes(np.asarray(x.known)) if x.sizes is None else x.sizes for x in operands]
            if (sizes := host.on_sizes(kind, function, arrays, dtypes, dtype)) is not None:
                return Value.of_sizes(sizes, dtype)
    return None


def _recipe(kind: str, evaluate: Callable[..., Value | None], operands: Sequence[Value], size: int) -> _Recipe | None:
    """The host never reads all of a reduction's terms, since reading its result costs less."""
    length = 1 + max(x.recipe.length if x.recipe else 0 for x in operands)
    if (
        kind.startswith("REDUCE_")
        or length > _LONGEST_RECIPE
        or max(size, *(x.size for x in operands)) > host.MOST_SIZES
    ):
        return None
    return _Recipe(evaluate, operands, length, all(x.is_switch for x in operands))


def elementwise(kind: str, *operands: Operand, dtype: DType | None = None) -> Value:
    """Plain numbers take the dtype of the last Value. The operands take the physical layout of the largest one."""
    element = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
    values = [x if isinstance(x, Value) else _number(x, element) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in values))
    lead = max(values, key=lambda x: (hint(x.size), x.order is not None))
    if lead.order is not None and lead.rank == len(shape):
        lined_up = [x.reshape(*[1] * (lead.rank - x.rank), *x.shape) if x.shape else x for x in values]
        physical = [x.transpose(inverse(lead.order)) if x.shape else x for x in lined_up]
        physical = [x if x.order is None else Value.held_in(x.spec()) for x in physical]
        return elementwise(kind, *physical, dtype=dtype).transpose(lead.order)
    settings = [np.zeros(1, np.int8)] * (kind == "MUL")
    return emit(kind, values, shape, dtype or element, host.ELEMENTWISE.get(kind), settings=settings)


def _number(number: float, dtype: DType) -> Value:
    if isinstance(number, Symbolic):
        return Value.of_sizes(number).cast(dtype)
    with np.errstate(over="ignore"):
        return Value.of(number, dtype)


def full(shape: Sequence[int], fill: float, dtype: DType) -> Value:
    return Value.of(fill, dtype).expand(shape)


def extremes(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS or dtype.kind == "f":
        return -math.inf, math.inf
    return (0, 1) if dtype == BOOL else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))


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
    on_host = partial(host.REDUCTIONS[kind], axis=axis, keepdims=True) if hint(x.size) <= host.MOST_ELEMENTS else None
    return emit(f"REDUCE_{kind}", [x], shape, x.dtype, on_host, axis=axis)


def _check_storable(dtype: DType) -> None:
    if dtype in STORABLE:
        return
    if (trace := current_import.get().trace).variables and not trace.exact:
        raise NeedsExactSizes  # the host may then know the value
    raise UnsupportedError(f"the device cannot compute in {dtype}" + "; use float32" * (dtype.kind == "f"))
