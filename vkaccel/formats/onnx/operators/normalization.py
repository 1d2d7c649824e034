"""Softmax and the normalizations, spelled so that the passes fuse them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx.arrays import positions
from vkaccel.formats.onnx.operators.elementwise import logarithm, power
from vkaccel.formats.onnx.operators.reductions import arg_max, mean
from vkaccel.formats.onnx.operators.registry import TRANSLATORS, Call, Translator, translates
from vkaccel.formats.onnx.protos import dtype_of
from vkaccel.formats.onnx.values import Value
from vkaccel.graph.dtypes import FP32
from vkaccel.plan.sizes import Span


def norm(x: Value, p: int, axes: Sequence[int]) -> Value:
    total = power(abs(x), Value.of(p, FP32)).reduce("SUM", axes)
    return total.apply("SQRT") if p == 2 else power(total, Value.of(1 / p, FP32))


def _softmax(x: Value, axis: int) -> Value:
    powers = (x - x.reduce("MAX", [axis])).apply("EXP")
    return powers * powers.reduce("SUM", [axis]).apply("RECIPROCAL")


def _log_softmax(x: Value, axis: int) -> Value:
    below = x - x.reduce("MAX", [axis])
    return below - logarithm(below.apply("EXP").reduce("SUM", [axis]))


def _hardmax(x: Value, axis: int) -> Value:
    return arg_max(x, axis=axis).equals(positions(x.shape[axis]).along(axis, x.rank)).cast(x.dtype) if x.size else x


def _along_axis(function: Callable[[Value, int], Value]) -> Translator:
    def translate(x: Value, *, axis: int | None = None, call: Call) -> Value:
        if call.node.version >= 13:
            return function(x, -1 if axis is None else axis)
        axis = x.axis(1 if axis is None else axis)  # these versions take the axes from there on as one
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(*x.shape)

    return translate


TRANSLATORS |= {
    "Softmax": _along_axis(_softmax),
    "LogSoftmax": _along_axis(_log_softmax),
    "Hardmax": _along_axis(_hardmax),
}


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Over the last axes. With the mean, and the reciprocal of the standard deviation."""
    if len(axes) > 1 and x.order is None:  # as one axis, they fuse
        kept, flat = x.shape[: axes[0]], x.reshape(*x.shape[: axes[0]], math.prod(x.shape[axes[0] :]))
        y, centre, factor = _standardized(flat, [len(kept)], epsilon)
        return y.reshape(*x.shape), centre.reshape(*kept, *[1] * len(axes)), factor.reshape(*kept, *[1] * len(axes))
    centre = mean(x, axes)
    offsets = x - centre
    factor = (mean(offsets * offsets, axes) + epsilon).apply("RSQRT")
    return offsets * factor, centre, factor


@translates("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    y, *statistics = _standardized(x, range(x.axis(axis), x.rank), epsilon)
    return [y * scale if bias is None else y * scale + bias, *(each.cast(dtype_of(stash_type)) for each in statistics)]


@translates("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return x * (mean(x * x, range(x.axis(axis), x.rank)) + epsilon).apply("RSQRT") * scale


@translates("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _standardized(x, range(2, x.rank), epsilon)[0] * scale.along(1, x.rank) + bias.along(1, x.rank)


@translates("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, call: Call
) -> Value:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups * math.prod(x.shape[2:]))
    if call.node.version < 21:  # these versions have a scale and a bias for each group, not for each channel
        return instance_norm(groups, scale, bias, epsilon=epsilon).reshape(*x.shape)
    y = _standardized(groups, [2], epsilon)[0].reshape(*x.shape)
    return y * scale.along(1, x.rank) + bias.along(1, x.rank)


@translates("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Sequence[int] = (0, 2, 3)) -> Value:
    offsets = x - mean(x, axes)
    return offsets / (mean(offsets * offsets, axes).apply("SQRT") + 1e-9)


@translates("BatchNormalization")
def batch_norm(
    x: Value, *vectors: Value, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, call: Call
) -> list[Value]:
    scale, bias, centre, variance = (vector.along(1, x.rank) for vector in vectors)
    statistics = []
    # Before opset 14, asking for the statistics is what turns training on.
    if training_mode or (call.node.version < 14 and any(call.node.outputs[1:])):
        axes, before = [0, *range(2, x.rank)], (centre, variance)
        centre = mean(x, axes)
        variance = mean((x - centre) * (x - centre), axes)
        statistics = [
            old * momentum + new * (1 - momentum) for old, new in zip(before, (centre, variance), strict=True)
        ]
        # What ONNX calls the saved variance is, in ONNX Runtime, the reciprocal of the standard deviation.
        statistics += [centre, (variance + epsilon).apply("RSQRT")]
    y = (x - centre) * (scale / (variance + epsilon).apply("SQRT")) + bias
    return [y, *(each.reshape(each.size) for each in statistics)]


@translates("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = norm(x, p, [axis])
    return length.equals(0).where(0, x / length)


@translates("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    channels = int(x.shape[1])
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    if before + after >= 1024:
        raise UnsupportedError(f"size is {size}, and can be 1,024 at most")
    squares = (x * x).pad([(before, after) if axis == 1 else (0, 0) for axis in range(x.rank)])
    total = reduce(operator.add, (squares.part(1, Span(i, channels)) for i in range(before + after + 1)))
    return x / power(total * (alpha / size) + bias, Value.of(beta, FP32))
