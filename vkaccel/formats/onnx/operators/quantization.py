"""Quantization, and integer matmuls."""

from collections.abc import Sequence
from typing import Any

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx.operators.convolution import convolved
from vkaccel.formats.onnx.operators.elementwise import converted
from vkaccel.formats.onnx.operators.matmuls import multiplied
from vkaccel.formats.onnx.operators.registry import translates
from vkaccel.formats.onnx.operators.windows import windows
from vkaccel.formats.onnx.precision import widened
from vkaccel.formats.onnx.protos import dtype_of
from vkaccel.formats.onnx.values import Value, extremes
from vkaccel.graph.dtypes import FLOATS, FP32, INT32, UINT8, UINT16
from vkaccel.plan.sizes import span


def _spread(setting: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero-point for a tensor, for an axis or for blocks, shaped to broadcast over x."""
    if setting.size == 1:
        return setting.reshape()
    axis = x.axis(axis)
    if not block_size:
        return setting.along(axis, x.rank)
    before, after = setting.shape[: axis + 1], setting.shape[axis + 1 :]
    repeated = setting.reshape(*before, 1, *after).expand((block_size, *after))
    return repeated.reshape(*before[:-1], before[-1] * block_size, *after).part(axis, span(x.shape[axis]))


@translates("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    exactness = dtype_of(precision) if precision else scale.dtype if scale.is_float else FP32
    steps = widened(x.cast(exactness) / _spread(scale, x, axis, block_size).cast(exactness))
    steps = steps if dtype in FLOATS else steps.apply("ROUND")
    if zero is not None and zero.number() != 0:
        steps = steps + _spread(zero, x, axis, block_size).cast(FP32)
    if dtype in FLOATS:
        return converted(steps, dtype, saturate)
    if dtype.kind not in "iu" and dtype.name != "int4":
        raise UnsupportedError(f"the device cannot compute in {dtype}")
    least, most = extremes(dtype)
    return steps.maximum(least).minimum(most).cast(dtype)


@translates("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    steps = x.cast(FP32)
    if zero is not None and zero.number() != 0:
        steps = steps - _spread(zero, x, axis, block_size).cast(FP32)
    real = steps * _spread(scale, x, axis, block_size).cast(FP32)
    return real.cast(dtype_of(output_dtype)) if output_dtype else real


@translates("DynamicQuantizeLinear")
def quantize_dynamically(x: Value) -> list[Value]:
    least, most = x.reduce("MIN", range(x.rank), False).minimum(0), x.reduce("MAX", range(x.rank), False).maximum(0)
    scale = most.equals(least).where(1, (most - least) / 255)
    zero = (0 - least / scale).apply("ROUND").maximum(0).minimum(255).cast(UINT8)
    return [quantize(x, scale, zero), scale, zero]


def _centred(x: Value, zero: Value | None, axis: int) -> tuple[Value, int]:
    """With one known zero-point, which is what the kernels subtract."""
    if x.dtype.kind not in "iu":
        raise UnsupportedError(f"it cannot multiply {x.dtype} as integers")
    if zero is None or (known := zero.number()) is not None:
        return x, 0 if zero is None else int(known or 0)
    lined_up = zero.along(axis, x.rank) if zero.rank == 1 else zero
    return (x.cast(INT32) + (256 - lined_up.cast(INT32))).cast(UINT16), 256


@translates("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    (a, a_point), (b, b_point) = _centred(a, a_zero, max(-a.rank, -2)), _centred(b, b_zero, -1)
    return multiplied(a, b, INT32, (a_point, b_point))


@translates("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    by_row = a_scale.along(0, 2) if a_scale.rank == 1 and a_scale.size > 1 else a_scale
    factor = widened(by_row) * widened(b_scale) / widened(scale)
    sums = matmul_integer(a, b, a_zero, b_zero)
    return quantize(
        sums.cast(FP32) * (factor.reshape() if factor.size == 1 else factor), Value.of(1, FP32), zero, axis=-2
    )


@translates("ConvInteger")
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    geometry = windows(x, weights.shape[2:], auto_pad, dilations, pads, strides)
    (x, x_point), (weights, weight_point) = _centred(x, x_zero, 1), _centred(weights, weight_zero, 0)
    return convolved(x, weights, None, geometry, group, INT32, (x_point, weight_point))


@translates("QLinearConv")
def quantized_conv(*inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero, *bias = inputs
    sums = conv_integer(x, weights, x_zero, weight_zero, **attributes)
    sums = sums + bias[0].along(1, x.rank) if bias else sums
    return quantize(sums.cast(FP32) * (x_scale * weight_scale / scale).along(1, x.rank), Value.of(1, FP32), zero)
