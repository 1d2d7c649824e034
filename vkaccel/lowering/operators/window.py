"""Pooling and depthwise convolution, with window.comp."""

import numpy as np

from vkaccel.graph.dtypes import FLOATS, FP32, INT32
from vkaccel.lowering.formula import OWN, Formula, MicroProgram, Number, step, views_in, with_views
from vkaccel.lowering.launch import Launch, Operand, divisor, longest_run
from vkaccel.lowering.operators.copying import axes_of, reshaped, with_contiguous_rows
from vkaccel.lowering.operators.elementwise import extreme, operand, saturated
from vkaccel.lowering.operators.reduction import NEUTRALS, reduce
from vkaccel.lowering.operators.sums import (
    Slide,
    accumulate,
    addition,
    slides,
    sum_type,
    type_of,
    with_bias,
    zero_points,
)
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import ceil_div, is_at_least, same, same_shape, span
from vkaccel.plan.specs import Array
from vkaccel.spirv import codes

# A row of a kernel that is at most this long is unrolled, so that neighbouring results share its loads.
_MOST_TAPS = 7


def lower_depthwise(node: Node) -> View:
    planner, target, (x, weights, *_) = node.planner, node.target(), node.inputs
    *kernel, _, multiplier = weights.shape
    x = reshaped(planner, x.with_axis(4, multiplier), (*x.shape[:3], target.shape[3]))
    weights = with_contiguous_rows(planner, reshaped(planner, weights, (*kernel, target.shape[3])))
    opcode = addition(sum_type(node.result.dtype))
    _slide(planner, x, slides(node, tuple(kernel)), opcode, target, with_bias(node), zero_points(node, 3, 4), weights)
    return target


def lower_max_pool(node: Node) -> View:
    return _pool(node, extreme("MAX", node.result.dtype, node.attribute("nan_mode")), OWN, 0)


def lower_sum_pool(node: Node) -> View:
    return _pool(node, "FLOAT_ADD", OWN, 0)


def lower_avg_pool(node: Node) -> View:
    _, shape, dtype = node.result
    y, x = (
        _taps_inside(slide, size)
        for slide, size in zip(slides(node, node.attribute("kernel")), shape[1:3], strict=True)
    )
    counts = np.multiply.outer(y, x)[:, :, None]

    def by_pixel(values: Array) -> Formula:
        return operand(node.planner, node.planner.constant("counts", values), shape)

    before, after = zero_points(node, 1, 2)
    if dtype in FLOATS:
        return _pool(node, "FLOAT_ADD", step("FLOAT_DIV", OWN, by_pixel(counts.astype(FP32))), 0)
    bits = np.frexp(counts - 1)[1].astype(np.int64)  # TOSA's reciprocal_scale
    multipliers, shifts = ((2**30 + 1) << bits) // counts, 30 + bits
    mean = step("SCALE", OWN, by_pixel(multipliers.astype(INT32)), by_pixel(shifts.astype(INT32)))
    return _pool(node, "INT_ADD", saturated(step("INT_ADD", mean, Number(after)), dtype), before)


def _taps_inside(slide: Slide, outputs: int) -> Array:
    """For each output; or just once, if they agree."""
    starts = slide.origin + slide.stride * np.arange(outputs, dtype=np.int64)
    counts: Array = np.minimum(starts + slide.taps, slide.size) - np.maximum(starts, 0)
    return counts[:1] if (counts == counts[0]).all() else counts


def _pool(node: Node, opcode: str, formula: Formula, zero_point: int) -> View:
    planner, x, target, formula = node.planner, node.inputs[0], node.target(), node.finished(formula)
    covers_image = same_shape(node.attribute("kernel"), x.shape[1:3]) and same_shape(target.shape[1:3], (1, 1))
    if not covers_image or not all(same(count, 0) for count in node.attribute("pad")):
        _slide(planner, x, slides(node, node.attribute("kernel")), opcode, target, formula, (zero_point, 0))
        return target
    # A global pool has too few results to keep a device busy, unless their sums are split.
    batch, height, width, channels = x.shape
    terms = reshaped(planner, x, (batch, 1, 1, height * width, channels)).transposed((0, 1, 2, 4, 3))
    centred = step("INT_SUB", OWN, Number(zero_point * height * width)) if opcode == "INT_ADD" else OWN
    reduce(planner, terms, opcode, target, with_views(formula, lambda view: view, own=centred))
    return target


def _slide(
    planner: Planner,
    image: View,
    geometry: list[Slide],
    opcode: str,
    result: View,
    formula: Formula,
    zeros: tuple[int, ...],
    weights: View | None = None,
) -> None:
    image, (y, x) = with_contiguous_rows(planner, image), geometry
    run = max(4, longest_run([image, result, *views_in(formula)], result.shape[3]))
    overlapping = x.dilation == 1 and x.stride <= min(2, x.taps - 1) and x.taps <= _MOST_TAPS

    def emit(target: View, program: MicroProgram, may_cut: bool) -> None:
        def build(box: Box) -> Dispatch:
            batch, down, across, channels, taps_y, taps_x = box
            taps = taps_x.size if overlapping else 1
            pixels = _pixels_at_once(planner, run, across.size) if taps > 1 or weights else 1
            groups = ceil_div(across.size, pixels)
            reach = image.part((batch, y.reach(down, taps_y), x.reach(across, taps_x), channels))
            corner = image.part((batch, span(1), span(1), channels)).transposed(())
            sources = [Operand(corner, reach, [run, *image.strides[:3]])]
            if weights:
                taken = weights.part((taps_y, taps_x, channels))
                sources.append(Operand(taken.transposed(()), taken, [run, *taken.strides[:2]]))
            launch = Launch(
                planner, target.part(box[:4]), sources, program.with_views(lambda view: view.part(box[:4])), run=run
            )
            constants = {
                "OPCODE": codes()[f"OP_{opcode}"],
                "WEIGHTED": bool(weights),
                "RESUME": bool(taps_y.start or taps_x.start),
            }
            constants |= {"PIXELS": pixels, "TAPS": taps, "SHIFT": x.stride if taps > 1 else 1}
            parameters = {
                "runs": divisor(launch.runs),
                "groups": divisor(groups),
                "y": y.parameters(down, taps_y, image.strides[1]),
                "x": x.parameters(across, taps_x, image.strides[2], taps),
                "batch_stride": image.strides[0],
                "weight_strides": weights.strides[:2] if weights else (),
                "zero_points": zeros,
                "neutral": NEUTRALS[opcode],
            }
            count, window = batch.size * down.size * groups * launch.runs, taps_y.size * taps_x.size
            return launch.items(
                "window",
                count,
                constants,
                parameters,
                trips_each=window // taps,
                work=16 * count * pixels * run * window,
            )

        cuts = (1,) if may_cut else ()
        planner.emit(
            [*axes_of(target.shape), Axis(y.taps, cuts), Axis(x.taps, cuts)],
            build,
        )

    accumulate(planner, result, formula, type_of(opcode), emit)


def _pixels_at_once(planner: Planner, run: int, width: int) -> int:
    most = (32 if planner.on_cpu else 16) // run
    return most if is_at_least(width, most) else width
