"""FFT2D and RFFT2D, as passes of fft.comp along each axis. A complex number is one 64-bit element."""

import numpy as np

from vkaccel.graph.dtypes import FP32, INT48
from vkaccel.lowering.formula import number
from vkaccel.lowering.launch import Launch, Operand
from vkaccel.lowering.operators.copying import copied, reshaped
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import ceil_div, span
from vkaccel.plan.specs import Array, TensorSpec

_MOST_RADIX_BITS = 3


def lower_fft(node: Node) -> list[View]:
    planner, direction = node.planner, 1 if node.attribute("inverse") else -1
    across = _transform(planner, [part.with_axis(3) for part in node.inputs], direction)
    spectrum = across.transposed((0, 1, 2)).along(2, span(node.result.shape[2]))
    if spectrum.shape[1] > 1:
        if spectrum.strides[0] * INT48.itemsize > planner.limits.binding_range(False):  # a column spans the image
            columns = copied(planner, spectrum.transposed((0, 2, 1))).with_axis(3)
            spectrum = _transform(planner, [columns], direction).transposed((0, 2, 1))
        else:
            spectrum = _transform(planner, [spectrum.with_axis(1)], direction).transposed((0, 2, 3))
    strides = tuple(2 * stride for stride in spectrum.strides)
    return [View(spectrum.storage, FP32, spectrum.shape, strides, 2 * spectrum.offset + part) for part in (0, 1)]


def _transform(planner: Planner, parts: list[View], direction: int) -> View:
    """Along axis 2 of four. `parts` are one complex tensor, or a real one and perhaps an imaginary one."""
    bits, done = parts[0].shape[2].bit_length() - 1, 1
    for passes_left in range(max(1, ceil_div(bits, _MOST_RADIX_BITS)), 0, -1):
        radix_bits = ceil_div(bits, passes_left)
        parts = [_pass(planner, parts, done, radix_bits, direction)]
        bits, done = bits - radix_bits, done << radix_bits
    return parts[0]


def _pass(planner: Planner, parts: list[View], done: int, radix_bits: int, direction: int) -> View:
    """Joins transforms of length `done` into longer ones."""
    radix, (batch, outer, length, inner) = 1 << radix_bits, parts[0].shape
    groups = length // (done * radix)
    result = planner.scratch(parts[0].storage.spec.name, parts[0].shape, INT48)
    # Each of these has the legs as its last axis.
    legs = [
        reshaped(planner, part, (batch, outer, radix, groups, done, inner)).transposed((0, 1, 3, 4, 5, 2))
        for part in parts
    ]
    target = reshaped(planner, result, (batch, outer, groups, radix, done, inner)).transposed((0, 1, 2, 4, 5, 3))
    spec = TensorSpec("twiddles", (done, radix), INT48)
    twiddles = planner.derived(("twiddles", done, radix, direction), spec, lambda: [_twiddles(done, radix, direction)])
    sources = [legs[0], legs[-1], twiddles.with_axis(1).broadcast(target.shape)]

    def build(box: Box) -> Dispatch:
        def operand(view: View) -> Operand:
            reach = view.part((*box, span(radix)))
            return Operand(reach.along(5, span(1)), reach, [1])

        launch = Launch(planner, operand(target), list(map(operand, sources)), run=1)
        constants = {"RADIX_BITS": radix_bits, "FIRST": done == 1, "PARTS": len(parts) if parts[0].dtype == FP32 else 0}
        parameters = {
            "leg_strides": [view.strides[5] for view in (*sources, target)],
            "direction": number(direction, FP32).bits,
        }
        return launch.items("fft", launch.rows, constants, parameters, work=radix * launch.traffic)

    planner.emit(list(map(Axis, target.shape[:5])), build)
    return result


def _twiddles(done: int, radix: int, direction: int) -> Array:
    turns = np.multiply.outer(np.arange(done), np.arange(radix)) / (done * radix)
    # Rounding makes the quarter turns exact, so that a real input gives exact zeros where it should.
    values: Array = np.exp(2j * np.pi * direction * turns).round(15).astype(np.complex64).view(INT48)
    return values
