"""Arithmetic, comparisons, casts and activations."""

import math
import operator
from functools import reduce

import ml_dtypes

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx.context import current_import
from vkaccel.formats.onnx.operators.registry import TRANSLATORS, Translator, chosen, translates
from vkaccel.formats.onnx.protos import dtype_of
from vkaccel.formats.onnx.values import Value, elementwise, full
from vkaccel.graph.dtypes import FLOATS, FP32, INT4, INT32, INT64
from vkaccel.plan.specs import DType


def _unary(kind: str) -> Translator:
    return lambda x: x.apply(kind) if x.is_float else x.cast(FP32).apply(kind).cast(x.dtype)


def _binary(function: Translator) -> Translator:
    return lambda a, b: function(a, b)


def _quotient(a: Value, b: Value) -> Value:
    """INTDIV checks its divisor, which is needless if that is known to hold no zero."""
    cannot_fail = a.is_float or (b.known is not None and b.known.all())
    return a / b if cannot_fail else elementwise("INTDIV", a, b)


for _kind in (
    "Atan",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Floor",
    "Reciprocal",
    "Round",
    "Sigmoid",
    "Sin",
    "Sqrt",
    "Tanh",
):
    TRANSLATORS[_kind] = _unary(_kind.upper())
for _kinds, _function in {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "And BitwiseAnd": operator.and_,
    "Or BitwiseOr": operator.or_,
    "Xor BitwiseXor": operator.xor,
    "Equal": Value.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}.items():
    translates(*_kinds.split())(_binary(_function))


def _log1p(x: Value) -> Value:
    return x.apply("LOG1P")


@translates("Log")
def logarithm(x: Value) -> Value:
    """The total of a softmax is often 1 and very little more. Leaving out the 1 keeps the digits of its logarithm."""
    draft, (total, order) = current_import.get(), x.physical()
    chain, name = [], total.stored.name if total.stored else ""
    for kind, operand in (("REDUCE_SUM", 0), ("EXP", 0), ("SUB", 1), ("REDUCE_MAX", 0)):
        if name not in draft.producers or draft.producers[name].kind != kind:
            return x.apply("LOG")
        chain.append(draft.producers[name])
        name = chain[-1].inputs[operand]
    if chain[2].inputs[0] != name or chain[3].attributes["axis"] != (axis := chain[0].attributes["axis"]):
        return x.apply("LOG")
    below = Value.held_in(draft.tensors[chain[2].outputs[0]])
    ones, rest = below.equals(0).cast(FP32), below.equals(0).where(0, below.apply("EXP"))
    return _log1p(ones.reduce("SUM", [axis]) - 1 + rest.reduce("SUM", [axis])).cast(x.dtype).transpose(order)


def _expm1(x: Value) -> Value:
    return (x * 0.5).apply("TANH") * (x.apply("EXP") + 1)


def _cosh(x: Value) -> Value:
    root = (abs(x) * 0.5).apply("EXP")  # exp(x) itself would overflow too soon
    return root * 0.5 * root + 0.5 / root / root


def _signed_as(x: Value, magnitude: Value) -> Value:
    return (x < 0).where(-magnitude, magnitude)


def _asinh(x: Value) -> Value:
    a = abs(x)
    near = _log1p(a + a * a / (1 + (a * a + 1).apply("SQRT")))
    return _signed_as(x, (a > 1e9).where(a.apply("LOG") + math.log(2), near))


def _acosh(x: Value) -> Value:
    near = _log1p(x - 1 + (x - 1).apply("SQRT") * (x + 1).apply("SQRT"))
    return (x > 1e9).where(x.apply("LOG") + math.log(2), near)


def _softplus(x: Value) -> Value:
    return x.maximum(0) + _log1p((-abs(x)).apply("EXP"))


def _gelu(x: Value, *, approximate: str = "none") -> Value:
    if chosen({"none": False, "tanh": True}, "approximate", approximate):
        return (
            x * 0.5 * ((x * (x * x * (0.044715 * math.sqrt(2 / math.pi)) + math.sqrt(2 / math.pi))).apply("TANH") + 1)
        )
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("ERF") + 1)


def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return (x * alpha + beta).maximum(0).minimum(1)


_FORMULAS: dict[str, Translator] = {
    "Acos": lambda x: ((1 - x) / (1 + x)).apply("SQRT").apply("ATAN") * 2,
    "Acosh": _acosh,
    "Asin": lambda x: (x / ((1 - x) * (1 + x)).apply("SQRT")).apply("ATAN"),
    "Asinh": _asinh,
    "Atanh": lambda x: _signed_as(x, _log1p(abs(x) * 2 / (1 - abs(x))) * 0.5),
    "Celu": lambda x, *, alpha=1.0: (x < 0).where(_expm1(x / alpha) * alpha, x),
    "Cosh": _cosh,
    "Elu": lambda x, *, alpha=1.0: (x < 0).where(_expm1(x) * alpha, x),
    "Expm1": _expm1,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "LeakyRelu": lambda x, *, alpha=0.01: (x < 0).where(x * alpha, x),
    "Log1p": _log1p,
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Mish": lambda x: x * _softplus(x).apply("TANH"),
    "Selu": lambda x, *, alpha=1.67326319, gamma=1.05070102: (x < 0).where(_expm1(x) * alpha, x) * gamma,
    "Sinh": lambda x: x.apply("TANH") * _cosh(x),
    "Softplus": _softplus,
    "Tan": lambda x: x.apply("SIN") / x.apply("COS"),
}
TRANSLATORS |= _FORMULAS | {
    "Abs": lambda x: abs(x),
    "BitCast": lambda x, *, to: x.bitcast(dtype_of(to)),
    "BitwiseNot": lambda x: ~x,
    "IsNaN": lambda x: ~x.equals(x),
    "Max": lambda *terms: reduce(Value.maximum, terms),
    "Min": lambda *terms: reduce(Value.minimum, terms),
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "PRelu": lambda x, slope: (x < 0).where(x * slope, x),
    "Relu": lambda x: x.maximum(0),
    "Sign": lambda x: (x > 0).where(Value.of(1, x.dtype), x if x.dtype.kind == "u" else (x < 0).where(-1, x)),
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Where": lambda condition, a, b: condition.where(a, b),
}


@translates("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, dtype_of(to), saturate)


@translates("CastLike")
def cast_like(x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(x, target.dtype, saturate)


def converted(x: Value, dtype: DType, saturate: int) -> Value:
    if dtype == INT4 and x.is_float:
        raise UnsupportedError("a cast from floats to int4 is undefined past 7; use QuantizeLinear, which saturates")
    if saturate and dtype in FLOATS and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = x.cast(FP32).maximum(-largest).minimum(largest)
    return x.cast(dtype)


@translates("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@translates("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = x.cast(FP32) if x.dtype.itemsize == 1 else x  # E4M3FN has no infinity to compare with
    return x.equals(-math.inf if detect_negative else math.nan) | x.equals(math.inf if detect_positive else math.nan)


@translates("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = elementwise("REMAINDER", a, b) if a.is_float else a - _quotient(a, b) * b
    if fmod or a.dtype.kind == "u":
        return rest
    zero = (b < 0).where(Value.of(-0.0 if a.is_float else 0, a.dtype), 0)
    return rest.equals(0).where(zero, ((rest < 0) ^ (b < 0)).where(rest + b, rest))


@translates("Pow")
def power(x: Value, y: Value) -> Value:
    if (exponent := y.number()) in (1, 2, 3, 4):
        result = reduce(operator.mul, [x] * int(exponent or 0)).cast(x.dtype)
        return result.expand(y.shape)
    if not x.is_float and not y.is_float:
        return _whole_power(x, y)
    base = x if x.is_float else x.cast(FP32)
    if exponent == 0.5:
        return _root(x).expand(y.shape)
    inexact = elementwise("POW", base, y.cast(base.dtype)).cast(x.dtype)
    if inexact.known is not None or (exponent is not None and not exponent.is_integer()):
        return inexact
    # The device's power is a little off, which matters where the true one is whole.
    real = y.cast(FP32)
    if exponent is None:
        inexact = real.equals(0.5).where(_root(x), inexact)
    whole = real.equals(real.apply("FLOOR")) & base.equals(base.apply("FLOOR")) & (real >= 0) & (real < 64)
    return whole.where(_whole_power(x, y.cast(INT32)).cast(x.dtype), inexact)


def _root(x: Value) -> Value:
    if not x.is_float:
        return whole_root(x.cast(INT64), x.cast(FP32).apply("SQRT")).cast(x.dtype)
    # Unlike their square roots, these powers of -0 and -inf are positive.
    return x.equals(-math.inf).where(math.inf, abs(x.apply("SQRT")))


def whole_root(square: Value, estimate: Value) -> Value:
    """Newton's method mends an FP32 `estimate`. The square may have wrapped, since only a small difference counts."""
    root = estimate.cast(INT64)
    for _ in range(2):
        root = root + ((square - root * root).cast(FP32) / (root.cast(FP32).maximum(1) * 2)).cast(INT64)
    rest = square - root * root
    return root - (rest < 0).cast(INT64) + (rest > root * 2).cast(INT64)


def _whole_power(x: Value, y: Value) -> Value:
    """By squaring. An exponent of 64 or more overflows, unless the base is 0, 1 or -1."""
    result, square = full((), 1, x.dtype), x
    for bit in range(6):
        result, square = (y & 1 << bit).equals(0).where(result, result * square), square * square
    if x.is_float:  # the caller keeps only exponents from 0 to 63
        return result
    result = x.equals(0).where(y.equals(0).cast(x.dtype), result)
    return ((y < 0) & (abs(x) > 1)).where(0, result)


@translates("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    """A shift that is negative, or as long as the type, leaves only what the sign fills in."""
    inside = (y >= 0) & (y < 8 * x.dtype.itemsize)
    if chosen({"LEFT": True, "RIGHT": False}, "direction", direction):
        return inside.where(elementwise("LOGICAL_LEFT_SHIFT", x, y), 0)
    fill = full((), 0, x.dtype) if x.dtype.kind == "u" else -(x < 0).cast(x.dtype)
    return inside.where(elementwise("LOGICAL_RIGHT_SHIFT", x ^ fill, y), 0) ^ fill
