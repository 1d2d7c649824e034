"""Convolutions. The Graph's have their channels last."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.formats.onnx.operators.registry import Call, translates
from vkaccel.formats.onnx.operators.windows import Window, as_image, from_image, sliding, windows
from vkaccel.formats.onnx.values import Value, emit, full
from vkaccel.plan.sizes import clipped
from vkaccel.plan.specs import DType


def _fixed_shape(weights: Value) -> Value:
    """A plan serves weights of one shape."""
    return replace(weights, shape=tuple(map(int, weights.shape)))


def convolved(
    x: Value,
    weights: Value,
    bias: Value | None,
    geometry: Sequence[Window],
    group: int,
    dtype: DType,
    zero_points: Sequence[int] = (0, 0),
) -> Value:
    weights = _fixed_shape(weights)
    features, taken = weights.shape[:2]
    if len(geometry) > 3:
        raise UnsupportedError("it slides along more than three axes")
    if group < 1 or x.shape[1] != taken * group or features % group or (bias and bias.shape != (features,)):
        raise ValueError(
            f"weights of {list(weights.shape)} in {group} groups, or the bias, do not suit {list(x.shape)}"
        )
    if any(window.size > 0 and window.travel < 0 for window in geometry):
        raise ValueError(f"the kernel, {list(weights.shape[2:])}, is larger than shape {list(x.shape)} with its pads")
    (image, geometry), kernel = as_image(x, geometry), as_image(weights, geometry)[0]
    bias, shape = bias or full([1], 0, dtype), (x.shape[0], *(window.outputs for window in geometry))
    if not x.size or not weights.size:
        return from_image(bias.cast(dtype).expand((*shape, features)), x.rank)
    settings = [np.array([zero], own.dtype) for zero, own in zip(zero_points, (x, weights), strict=True)]
    attributes = {"dilation": tuple(window.dilation for window in geometry), **sliding(geometry)}

    kind = f"CONV{len(geometry)}D"  # lowering tells the groups from the weights' channels
    if taken == 1 and group > 1 and len(geometry) == 2:
        kind, kernel = "DEPTHWISE_CONV2D", kernel.reshape(group, -1, *kernel.shape[1:3]).transpose((2, 3, 0, 1))
    result = emit(kind, [image, kernel, bias], (*shape, features), dtype, None, settings=settings, **attributes)
    return from_image(result, x.rank)


@translates("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    call: Call,
) -> Value:
    geometry = windows(x, weights.shape[2:], auto_pad, dilations, pads, strides)
    return convolved(x, weights, bias, geometry, group, call.sum_type(x.dtype))


@translates("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    call: Call,
) -> Value:
    dtype, weights = call.sum_type(x.dtype), _fixed_shape(weights)
    geometry, sizes = windows(x, weights.shape[2:], auto_pad, dilations, pads, strides), []
    for axis, (window, extra) in enumerate(zip(geometry, output_padding or [0] * len(geometry), strict=True)):
        whole, before = (window.size - 1) * window.stride + window.span + extra, window.before
        size = whole - window.before - window.after
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - len(geometry)] if output_shape else window.size * window.stride
            total = clipped(whole - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        geometry[axis] = window._replace(before=before)
        sizes.append(size)
    taken, each, *taps = weights.shape
    kernel = (
        weights.reshape(group, taken // group, each, *taps).moveaxis(2, 1).reshape(group * each, taken // group, *taps)
    )

    if len(geometry) <= 2 and group == 1 and x.size and weights.size and all(w.dilation == 1 for w in geometry):
        if x.shape[1] != taken or (bias and bias.shape != (each,)) or any(size < 0 for size in sizes):
            raise ValueError(f"weights of {list(weights.shape)}, the bias or the pads do not suit {list(x.shape)}")
        (image, geometry), shape = as_image(x, geometry), (x.shape[0], *[1, *sizes][-2:], each)
        operands = [image, as_image(kernel, geometry)[0], bias or full([1], 0, x.dtype)]
        out_pad, stride = tuple(c for w in geometry for c in (-w.before, 0)), tuple(w.stride for w in geometry)
        settings = [np.zeros(1, x.dtype)] * 2
        spread = emit("TRANSPOSE_CONV2D", operands, shape, dtype, settings=settings, out_pad=out_pad, stride=stride)
        return from_image(spread, x.rank)

    # Otherwise it is an ordinary convolution, with the kernel reversed, of the input with zeros between its elements.
    plain = []
    for axis, (window, size) in enumerate(zip(geometry, sizes, strict=True), start=2):
        apart = x.reshape(*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])
        apart = apart.pad([(0, (window.stride - 1) * (other == axis + 1)) for other in range(apart.rank)])
        x = apart.reshape(*x.shape[:axis], window.size * window.stride, *x.shape[axis + 1 :])
        kernel, before = kernel.flipped(axis), window.span - 1 - window.before
        after = size + window.span - 1 - before - x.shape[axis]
        plain.append(Window(x.shape[axis], window.taps, 1, window.dilation, before, after))
    return convolved(x, kernel, bias, plain, group, dtype)
