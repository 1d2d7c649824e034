"""Steps over images and signals of any height and width."""

import math

import numpy as np

from tests.onnx.random_graphs.draft import step


def windows(draft, x, kernels=(1, 2, 3, 3)):
    """Gives the attributes, and for each spatial axis its size, window, stride and two pads."""
    axes = x.rank - 2
    draft.require_elements(*x.shape[2:])
    kernel = [draft.choice(*kernels) for _ in range(axes)]
    strides = [draft.choice(1, 2, 2, 3) for _ in range(axes)]
    dilation = draft.choice(1, 1, 1, 2)
    # A dilated window could step over a small input, and see only padding.
    pads = [draft.choice(*range(taps)) if dilation == 1 else 0 for taps in kernel * 2]
    spans = [dilation * (taps - 1) + 1 for taps in kernel]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": [dilation] * axes, "pads": pads}
    return attributes, list(zip(x.shape[2:], spans, strides, pads[:axes], pads[axes:], strict=True))


def bias(draft, channels):
    return draft.choice(None, draft.weights(channels, role="bias"))


@step("f", (3, 4, 4), image=True, weight=4)
def convolution(draft, x):
    attributes, axes = windows(draft, x)
    group = draft.choice(1, 1, x.shape[1])
    channels = group * draft.choice(1, 2) if group > 1 else draft.choice(3, 8)
    taps = (x.shape[1] // group, *attributes["kernel_shape"])
    sizes = [f"({size} + {before + after - span}) // {stride} + 1" for size, span, stride, before, after in axes]
    covers = all(span >= stride for _, span, stride, _, _ in axes)
    if covers and attributes["dilations"][0] == 1 and draft.choice(False, True):
        del attributes["pads"]
        attributes["auto_pad"] = draft.choice("SAME_UPPER", "SAME_LOWER")
        sizes = [f"ceil({size} / {stride})" for size, _, stride, _, _ in axes]
    draft.require_elements(*sizes)
    weights = draft.weights(channels, *taps, scale=math.prod(taps) ** -0.5)
    y = draft.op("Conv", x, weights, bias(draft, channels), group=group, **attributes)
    return [x.computed(y, [x.shape[0], channels, *sizes])]


@step("f", (3, 4, 4), image=True, weight=2)
def transposed_convolution(draft, x):
    attributes, axes = windows(draft, x)
    group, each = draft.choice(1, 1, x.shape[1]), draft.choice(1, 3)
    extras = [draft.choice(*range(stride)) for stride in attributes["strides"]]
    sizes = [
        f"({size} - 1) * {stride} + {span + extra - before - after}"
        for (size, span, stride, before, after), extra in zip(axes, extras, strict=True)
    ]
    draft.require_elements(*sizes)
    weights = draft.weights(x.shape[1], each, *attributes["kernel_shape"], scale=(x.shape[1] // group) ** -0.5)
    y = draft.op(
        "ConvTranspose", x, weights, bias(draft, group * each), group=group, output_padding=extras, **attributes
    )
    return [x.computed(y, [x.shape[0], group * each, *sizes])]


@step("f", (3, 4, 4), image=True, weight=4)
def pool(draft, x):
    kind, ceil_mode = draft.choice("MaxPool", "AveragePool"), draft.choice(0, 1)
    attributes, axes = windows(draft, x, kernels=(1, 2, 3, 5))
    # With dilations and ceil_mode, ONNX's tests and ONNX Runtime count the padding differently.
    if kind == "AveragePool" and not (ceil_mode and attributes["dilations"][0] > 1):
        attributes["count_include_pad"] = draft.choice(0, 1)
    sizes = []
    for size, span, stride, before, after in axes:
        steps = f"({size} + {before + after - span}) / {stride}"
        if ceil_mode:  # No window starts in the padding after the input.
            sizes.append(f"min(ceil({steps}) + 1, ceil(({size} + {before}) / {stride}))")
        else:  # ONNX Runtime rounds toward zero, so a window a little larger than the input gives one row.
            sizes.append(f"int({steps}) + 1")
    draft.require_elements(*sizes)
    y, shape = draft.op(kind, x, ceil_mode=ceil_mode, **attributes), [*x.shape[:2], *sizes]
    return [x.moved(y, shape) if kind == "MaxPool" else x.computed(y, shape)]


@step("f", (3, 4, 4), image=True)
def global_pool(draft, x):
    draft.require_elements(*x.shape[2:])
    y = draft.op(draft.choice("GlobalAveragePool", "GlobalMaxPool"), x)
    return [x.computed(y, [*x.shape[:2], *[1] * (x.rank - 2)])]


@step("f", (4,), image=True)
def resize_by_scales(draft, x):
    """Scales that are powers of two give exact positions, so that the nearest pixel is never in doubt."""
    scales = [draft.choice(0.5, 1, 2, 2) for _ in range(2)]
    sizes = [f"int({size} * {scale})" for size, scale in zip(x.shape[2:], scales, strict=True)]
    draft.require_elements(*sizes)
    attributes = {
        "mode": draft.choice("nearest", "nearest", "linear"),
        "coordinate_transformation_mode": draft.choice("half_pixel", "asymmetric"),
        "nearest_mode": draft.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    y = draft.op("Resize", x, None, np.float32([1, 1, *scales]), **attributes)
    return [x.computed(y, [*x.shape[:2], *sizes])]


@step("f", (4,), image=True)
def resize_to_match(draft, x):
    other = draft.input([draft.size(), draft.size()])
    draft.require_elements(*x.shape, *other.shape)
    draft.require(f"max({x.shape[2]}, {x.shape[3]}) <= 65")  # The error of a position grows with it.
    attributes = {
        "mode": draft.choice("linear", "linear", "cubic"),
        "coordinate_transformation_mode": draft.choice("half_pixel", "asymmetric", "align_corners"),
    }
    sizes = draft.vector(draft.op("Shape", x, end=2), draft.op("Shape", other))
    return [x.computed(draft.op("Resize", x, None, None, sizes, **attributes), [*x.shape[:2], *other.shape])]
