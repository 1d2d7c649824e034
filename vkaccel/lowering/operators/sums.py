"""What the operators that accumulate have in common."""

from collections.abc import Callable
from typing import NamedTuple

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import FLOATS, FP32, INT32, INT48
from vkaccel.lowering.formula import OWN, Formula, MicroProgram, compiled, step, with_views
from vkaccel.lowering.launch import divisor
from vkaccel.lowering.operators.elementwise import evaluate, operand
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import View
from vkaccel.plan.sizes import Span, is_static, span
from vkaccel.plan.specs import DType

_ONE_ELEMENT = span(1)


def sum_type(result: DType) -> DType:
    return FP32 if result in FLOATS else INT48 if result == INT48 else INT32


def addition(sums: DType) -> str:
    return {FP32: "FLOAT_ADD", INT32: "INT_ADD", INT48: "WIDE_ADD"}[sums]


def type_of(opcode: str) -> DType:
    return {"FLOAT": FP32, "INT": INT32, "WIDE": INT48}[opcode.partition("_")[0]]


def with_bias(node: Node) -> Formula:
    bias = operand(node.planner, node.inputs[2], node.result.shape)
    return node.finished(step(addition(sum_type(node.result.dtype)), OWN, bias))


def zero_points(node: Node, *operands: int) -> tuple[int, ...]:
    return tuple(int(node.values(index)[0]) for index in operands)


def accumulate(
    planner: Planner, target: View, formula: Formula, sums: DType, emit: Callable[[View, MicroProgram, bool], None]
) -> None:
    """Calls `emit` with a target, its epilogue, and whether a sum may take several dispatches.

    Only sums that are stored as they are can be taken up again, so a long one gets its epilogue in a later pass.
    """
    if formula is OWN and target.dtype == sums:
        emit(target, compiled(OWN, sums), True)
        return
    try:
        emit(target, compiled(formula, target.dtype), False)
    except UnsupportedError:
        stored = planner.scratch(target.storage.spec.name, target.shape, sums)
        emit(stored, compiled(OWN, sums), True)
        evaluate(planner, with_views(formula, lambda view: view, own=stored), target)


class Slide(NamedTuple):
    """How a kernel moves along one axis of its input: `Sliding` in shaders/include/common.glsl."""

    taps: int
    stride: int
    dilation: int
    origin: int
    size: int

    def reach(self, outputs: Span, taps: Span, within: Span = _ONE_ELEMENT) -> Span:
        """The input that they read, or some one element if that is all padding."""
        if not is_static(*self, outputs.start, outputs.size):
            return span(self.size)
        first = self.origin + outputs.start * self.stride + taps.start * self.dilation + within.start
        last = self.origin + outputs.last * self.stride + taps.last * self.dilation + within.last
        first, last = (min(max(position, 0), self.size - 1) for position in (first, last))
        return span(first, last + 1)

    def parameters(self, outputs: Span, taps: Span, pitch: int, taps_a_trip: int = 1) -> tuple[object, ...]:
        origin = self.origin + outputs.start * self.stride + taps.start * self.dilation
        return (
            divisor(outputs.size),
            divisor(taps.size // taps_a_trip),
            origin,
            self.stride,
            self.dilation,
            self.size,
            pitch,
        )


def slides(node: Node, kernel: tuple[int, ...]) -> list[Slide]:
    """How a convolution's or a pool's window moves along each axis."""
    stride, pad, dilation = node.attribute("stride"), node.attribute("pad"), node.attribute("dilation", (1, 1))
    return [
        Slide(taps, stride[i], dilation[i], -pad[2 * i], node.inputs[0].shape[1 + i]) for i, taps in enumerate(kernel)
    ]
