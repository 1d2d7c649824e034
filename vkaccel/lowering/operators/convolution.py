"""Convolutions on the matrix-multiply core, which reads each patch of the input in place."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from vkaccel.errors import UnsupportedError
from vkaccel.lowering.formula import Formula, Number, views_in, with_views
from vkaccel.lowering.launch import Operand, divisor
from vkaccel.lowering.operators.copying import padded, reshaped, with_contiguous_rows
from vkaccel.lowering.operators.elementwise import evaluate
from vkaccel.lowering.operators.matmul import Loader, multiply, multiply_matrices
from vkaccel.lowering.operators.panels import panels
from vkaccel.lowering.operators.sums import Slide, slides, with_bias, zero_points
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.targets.matmul import Factors, MatmulShape, choose_tiling
from vkaccel.lowering.views import Box, View
from vkaccel.plan.sizes import Span, ceil_div, minimum, round_up, same, same_shape, span
from vkaccel.plan.specs import DType


@dataclass(frozen=True)
class _Patches:
    image: View  # with x and the channels as one axis
    slides: list[Slide]  # the last counts elements, and its taps are segments
    segment_length: int
    k_grain: int  # the elements in a load
    whole_loads: bool
    group_stride: int  # each group of channels is one matrix of the batch

    @property
    def dtype(self) -> DType:
        return self.image.dtype

    @property
    def segment(self) -> int:
        return round_up(self.segment_length, self.k_grain)

    def loader(self, matrices: Span, rows: Box, ks: Span) -> Loader:
        images, *outputs = rows
        *taps, within = _enclosing_box(ks, (*(slide.taps for slide in self.slides), self.segment))
        reach = [slide.reach(*spans) for slide, *spans in zip(self.slides, outputs, taps, strict=True)]
        reach[-1] = self.slides[-1].reach(outputs[-1], taps[-1], within)
        first, last = (number * self.group_stride for number in (matrices.start, matrices.last))
        reach[-1] = span(reach[-1].start, minimum(reach[-1].stop + last, self.image.shape[-1]))
        corner = self.image.along(0, images).along(-1, span(first, first + 1)).transposed(())
        x, pitches = self.slides[-1], self.image.strides[1:]
        steps = [self.k_grain, *self.image.strides[:-1], x.origin, x.stride, x.dilation, self.group_stride]
        parameters = {
            "lhs_batch_stride": self.group_stride,
            "lhs_row_stride": self.image.strides[0],
            "axes": [
                slide.parameters(part, span(slide.taps), pitch)
                for slide, part, pitch in zip(self.slides, outputs, pitches, strict=True)
            ],
            "segment": divisor(self.segment),
            "segment_length": self.segment_length,
            "first_k": ks.start,
        }
        constants = {"AXES": len(self.slides), "WHOLE_LOADS": self.whole_loads}
        return Loader(Operand(corner, self.image.part((images, *reach)), steps), constants, parameters)


def _enclosing_box(elements: Span, shape: tuple[int, ...]) -> Box:
    """The box round a span of the elements of an array."""
    box, split = [], False
    corners = (np.unravel_index(int(end), tuple(map(int, shape))) for end in (elements.start, elements.last))
    for first, last, size in zip(*corners, shape, strict=True):
        box.append(span(size) if split else span(int(first), int(last) + 1))
        split |= bool(first != last)
    return tuple(box)


def lower_convolution(node: Node) -> View:
    target, (x, weights, *_) = node.target(), node.inputs
    _convolve(
        node.planner, x, weights, slides(node, weights.shape[1:-1]), zero_points(node, 3, 4), target, with_bias(node)
    )
    return target


def lower_transpose_convolution(node: Node) -> View:
    """The results that lie a stride apart use the same taps, so each such grid is an ordinary convolution."""
    planner, target, formula, weights = node.planner, node.target(), with_bias(node), node.inputs[1]
    image, strides, pads = (
        with_contiguous_rows(planner, node.inputs[0]),
        node.attribute("stride"),
        node.attribute("out_pad"),
    )
    axes = list(zip(weights.shape[1:3], strides, pads[::2], image.shape[1:3], target.shape[1:3], strict=True))
    if any(taps < stride for taps, stride, *_ in axes):  # some results have no taps, and only the bias
        evaluate(planner, with_views(formula, lambda view: view, own=Number(0)), target)

    def phases(taps: int, stride: int, pad: int, size: int, outputs: int) -> list[tuple[Span, Span, Slide]]:
        found = []
        for phase in range(min(taps, stride)):
            used, first = span(phase, taps, stride).reversed(), ceil_div(-pad - phase, stride)
            if (results := span(pad + phase + first * stride, outputs, stride)).size > 0:
                found.append((used, results, Slide(used.size, 1, 1, first - used.size + 1, size)))
        return found

    for (taps_y, down, y), (taps_x, across, x) in product(*(phases(*axis) for axis in axes)):
        box = (span(target.shape[0]), down, across, span(target.shape[3]))
        kernel = weights.along(1, taps_y).along(2, taps_x)
        grid = with_views(formula, partial(View.part, box=box))
        _convolve(planner, image, kernel, [y, x], zero_points(node, 3, 4), target.part(box), grid)
    return target


def _convolve(
    planner: Planner,
    x: View,
    weights: View,
    geometry: list[Slide],
    zeros: tuple[int, ...],
    target: View,
    formula: Formula,
) -> None:
    features, channels, pixels = target.shape[-1], x.shape[-1], math.prod(target.shape[:-1])
    taken = weights.shape[-1]
    groups = channels // taken
    pointwise = same_shape(x.shape[:-1], target.shape[:-1]) and all(
        slide[:2] == (1, 1) and same(slide.origin, 0) for slide in geometry
    )
    if pointwise and groups == 1 and all(view.reshaped((pixels, features)) for view in (target, *views_in(formula))):
        a, b = reshaped(planner, x, (1, pixels, channels)), reshaped(planner, weights, (1, features, channels))
        multiply_matrices(planner, a, b.transposed((0, 2, 1)), zeros, target, formula)
        return

    # Without dilation or groups, the taps along x lie side by side, and make one segment.
    *outer, last = geometry
    joined = last.taps if last.dilation == groups == 1 else 1
    along_x = Slide(last.taps // joined, *(channels * count for count in last[1:]))
    if (
        -along_x.origin + along_x.size + (target.shape[-2] * last.stride + last.taps * last.dilation) * channels
        >= 2**32
    ):
        raise UnsupportedError("a padded row of the input has more than 2**31 elements; use less padding")
    length, segments = joined * taken, weights.size // (features * joined * taken)
    sizes = MatmulShape(groups, pixels, features // groups, segments * round_up(length, 4))
    tiling = choose_tiling(sizes, planner, Factors((x.dtype, weights.dtype), zeros, length))
    image = with_contiguous_rows(planner, reshaped(planner, x, (*x.shape[:-2], x.shape[-2] * channels)))
    patches = _Patches(image, [*outer, along_x], length, tiling.load, taken % tiling.load == 0, taken * (groups > 1))

    rows = padded(
        planner,
        reshaped(planner, weights, (features, segments, length)),
        [(0, 0), (0, 0), (0, patches.segment - length)],
    )
    rhs = reshaped(planner, rows, (groups, sizes.n, segments * patches.segment)).transposed((0, 2, 1))

    def by_group(view: View) -> View:
        return view.along(-1, span(sizes.n)).with_axis(0, groups, sizes.n * view.strides[-1] * (groups > 1))

    packed = panels(planner, rhs, tiling, pays=True)
    multiply(planner, tiling, patches, packed, zeros, by_group(target), with_views(formula, by_group))
