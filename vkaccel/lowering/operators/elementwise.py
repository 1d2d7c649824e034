"""Elementwise operators as formulas, and map.comp, which evaluates one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from vkaccel.graph.dtypes import BOOL, FLOATS, FP32, INT8, INT32, INT48, UINT64, is_wide, unsigned
from vkaccel.lowering.formula import OWN, Formula, Number, Step, compiled, nodes, number, rounded, step
from vkaccel.lowering.launch import Launch, divisor
from vkaccel.lowering.operators.copying import axes_of, dense
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import Box, View, merged
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import is_static, same
from vkaccel.plan.specs import DType, Shape

Rule: TypeAlias = Callable[[Node, Sequence[Formula]], Formula]  # given the formulas of the node's operands

_SIGN = 1 << 31


def evaluate(planner: Planner, formula: Formula, target: View) -> None:
    assert OWN not in nodes(formula), "the map kernel's own value is a position, which only RANGE has a use for"
    program = compiled(formula, target.dtype)
    target, *operands = merged([target, *program.operands])
    program = program._replace(operands=tuple(operands))

    def build(box: Box) -> Dispatch:
        launch = Launch(planner, target.part(box), (), program.with_views(lambda view: view.part(box)), rows="free")
        return launch.items("map", launch.rows * launch.runs, {}, {"runs": divisor(launch.runs)})

    planner.emit(axes_of(target.shape), build)


def evaluated(planner: Planner, formula: Formula, shape: Shape) -> View:
    """A new FP32 tensor that holds the formula's values."""
    target = planner.scratch("intermediate", shape, FP32)
    evaluate(planner, formula, target)
    return target


def operand(planner: Planner, view: View, shape: tuple[int, ...]) -> Formula:
    """A tensor, broadcast to `shape`."""
    if same(view.size, 1) and view.storage in planner.tables and is_static(view.offset):
        size = planner.tables[view.storage][view.offset]
        if view.dtype.itemsize == 4 or -(2**31) <= size < 2**31:
            return Number(size)
    if planner.is_constant(view) and view.size == 1:
        value = planner.values(view).item()
        if not is_wide(view.dtype) or abs(value) < 2**31:
            return number(value, view.dtype)
    return view.broadcast(shape)


def lower_elementwise(node: Node) -> View:
    target = node.target()
    operands = [operand(node.planner, view, target.shape) for view in node.inputs]
    evaluate(node.planner, FORMULAS[node.operator.kind](node, operands), target)
    return target


def family(dtype: DType) -> str:
    """How the opcodes for its arithmetic start."""
    return "FLOAT" if dtype in FLOATS else "WIDE" if is_wide(dtype) else "INT"


def extreme(which: str, dtype: DType, nan_mode: str) -> str:
    """The opcode for "MAX" or "MIN"."""
    return f"{family(dtype)}_{which}" + "_NUMBER" * (dtype in FLOATS and nan_mode == "IGNORE")


def clamped(x: Formula, low: float, high: float, dtype: DType = INT32, nan_mode: str = "PROPAGATE") -> Formula:
    floored = step(extreme("MAX", dtype, nan_mode), x, number(low, dtype))
    return step(extreme("MIN", dtype, nan_mode), floored, number(high, dtype))


def magnitude(x: Formula) -> Formula:
    """The absolute value of a float."""
    return step("AND", x, Number(~_SIGN))


def saturated(x: Formula, dtype: DType) -> Formula:
    return clamped(x, np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else x


def _exact(opcode: str) -> Rule:
    return lambda node, operands: step(opcode, *operands)


def _rounding(opcode: str) -> Rule:
    return lambda node, operands: rounded(step(opcode, *operands), node.result.dtype)


def _by_type(name: str) -> Rule:
    def rule(node: Node, operands: Sequence[Formula]) -> Formula:
        dtype = node.inputs[0].dtype
        opcode = f"{family(dtype)}_{name}" + "_UNSIGNED" * (name == "DIV" and dtype == UINT64)
        result = step(opcode, *operands[:2])
        return result if node.result.dtype == BOOL else rounded(result, node.result.dtype)

    return rule


def _greater(node: Node, operands: Sequence[Formula]) -> Formula:
    if node.inputs[0].dtype == UINT64:  # with the top bit turned over, they compare as signed numbers
        operands = [step("XOR", x, step("WIDE_SHIFT_LEFT", Number(1), Number(63))) for x in operands]
    return _by_type("GREATER")(node, operands)


def _greater_equal(node: Node, operands: Sequence[Formula]) -> Formula:
    if is_wide(node.inputs[0].dtype):
        return step("XOR", _greater(node, operands[::-1]), Number(1))
    return _by_type("GREATER_EQUAL")(node, operands)


def _extreme(which: str) -> Rule:
    def rule(node: Node, operands: Sequence[Formula]) -> Formula:
        if node.result.dtype == UINT64:
            return step("SELECT", _greater(node, operands if which == "MAX" else operands[::-1]), *operands)
        return step(extreme(which, node.result.dtype, node.attribute("nan_mode")), *operands)

    return rule


def _clamp(node: Node, operands: Sequence[Formula]) -> Formula:
    low, high, nan_mode = map(node.attribute, ("min_val", "max_val", "nan_mode"))
    return clamped(operands[0], low, high, node.result.dtype, nan_mode)


def _abs(node: Node, operands: Sequence[Formula]) -> Formula:
    (x,) = operands
    return magnitude(x) if node.result.dtype in FLOATS else step("INT_MAX", x, step("INT_SUB", Number(0), x))


def _negate(node: Node, operands: Sequence[Formula]) -> Formula:
    if node.result.dtype in FLOATS:
        return step("XOR", operands[0], Number(_SIGN))
    return saturated(step("INT_SUB", Number(node.values(1)[0] + node.values(2)[0]), operands[0]), node.result.dtype)


def _mul(node: Node, operands: Sequence[Formula]) -> Formula:
    return step("SCALE", *operands) if node.values(2)[0] else _by_type("MUL")(node, operands)


def _shift_left(node: Node, operands: Sequence[Formula]) -> Formula:
    return _rounding("WIDE_SHIFT_LEFT" if is_wide(node.result.dtype) else "SHIFT_LEFT")(node, operands)


def _shift_right(node: Node, operands: Sequence[Formula]) -> Formula:
    dtype = node.result.dtype
    if is_wide(dtype):
        return step("WIDE_SHIFT_RIGHT", *operands)
    return rounded(step("SHIFT_RIGHT", rounded(operands[0], unsigned(dtype)), operands[1]), dtype)


def _shift_right_signed(node: Node, operands: Sequence[Formula]) -> Formula:
    x, shift = operands
    return step("SCALE", x, Number(1), shift) if node.attribute("round") else step("SHIFT_RIGHT_SIGNED", x, shift)


def _table(node: Node, operands: Sequence[Formula]) -> Formula:
    x, table = operands[0], dense(node.planner, node.inputs[1])

    def entry(index: Formula, ahead: int) -> Formula:
        return Step("LOOKUP", (step("INT_ADD", index, Number(ahead)),), table=table)

    if table.dtype == INT8:
        return entry(x, 128)
    seven = Number(7)
    index = step("SHIFT_RIGHT_SIGNED", x, seven)
    base = entry(index, 256)
    between = step("INT_MUL", step("INT_SUB", entry(index, 257), base), step("AND", x, Number(127)))
    return step("INT_ADD", step("SHIFT_LEFT", base, seven), between)


def _cast(node: Node, operands: Sequence[Formula]) -> Formula:
    (x,), source, result = operands, node.inputs[0].dtype, node.result.dtype
    if result == BOOL:
        return step("SELECT", x, Number(1), Number(0))
    if source in FLOATS and result not in FLOATS:
        return saturated(step("TO_INT", x), result)
    if result in FLOATS and source not in FLOATS:
        x = step("TO_FLOAT_ODD" if source == INT32 and result != FP32 else "TO_FLOAT", x)
    return rounded(x, result)


def _convert(node: Node, operands: Sequence[Formula]) -> Formula:
    (x,), source, result = operands, node.inputs[0].dtype, node.result.dtype
    if result == BOOL:
        return step("XOR", step(f"{family(source)}_EQUAL", x, Number(0)), Number(1))
    if result in FLOATS and is_wide(source):
        return rounded(step("WIDE_TO_FLOAT" + "_UNSIGNED" * (source == UINT64), x), result)
    if result in FLOATS:
        return _cast(node, operands)
    whole = step("TRUNCATE", x) if source in FLOATS else x
    return Step("ROUND", (whole,), rounded_to=result) if result.itemsize < 8 else whole


def _rescale(node: Node, operands: Sequence[Formula]) -> Formula:
    x, multiplier, shift = operands[:3]
    source, result = (
        unsigned(dtype) if node.attribute(f"{side}_unsigned") else dtype
        for side, dtype in (("input", node.inputs[0].dtype), ("output", node.result.dtype))
    )
    before, after = (node.planner.values(node.inputs[i]).view(dtype).item() for i, dtype in ((3, source), (4, result)))
    if source.kind == "u":
        x = rounded(x, source)
    if source.itemsize < 4:
        x = step("INT_SUB", x, Number(before))
    # SINGLE_ROUND is within what INEXACT_ROUND allows.
    opcode = "SCALE_DOUBLE_ROUND" if node.attribute("rounding_mode") == "DOUBLE_ROUND" else "SCALE"
    x = step("SCALE_WIDE" if source == INT48 else opcode, x, multiplier, shift)
    if result.itemsize < 4:
        x = saturated(step("INT_ADD", x, Number(after)), result)
    return rounded(x, node.result.dtype) if result.kind == "u" else x


FORMULAS: dict[str, Rule] = {
    **{
        kind: _rounding(kind)
        for kind in ("ATAN", "COS", "ERF", "EXP", "LOG", "POW", "RECIPROCAL", "RSQRT", "SIGMOID", "SIN", "SQRT", "TANH")
    },
    **{kind: _exact(kind) for kind in ("CEIL", "CLZ", "FLOOR", "SELECT")},
    "LOG1P": _rounding("LOG1P"),
    **{f"{group}_{name}": _exact(name) for group in ("BITWISE", "LOGICAL") for name in ("AND", "OR", "XOR")},
    **{kind: _by_type(kind) for kind in ("ADD", "SUB", "DIV", "EQUAL", "REMAINDER")},
    "ABS": _abs,
    "ARITHMETIC_RIGHT_SHIFT": _shift_right_signed,
    "BITWISE_NOT": lambda node, operands: step("XOR", operands[0], Number(-1)),
    "CAST": _cast,
    "CLAMP": _clamp,
    "CONVERT": _convert,
    "GREATER": _greater,
    "GREATER_EQUAL": _greater_equal,
    "INTDIV": _by_type("DIV"),
    "LOGICAL_LEFT_SHIFT": _shift_left,
    "LOGICAL_NOT": lambda node, operands: step("XOR", operands[0], Number(1)),
    "LOGICAL_RIGHT_SHIFT": _shift_right,
    "MAXIMUM": _extreme("MAX"),
    "MINIMUM": _extreme("MIN"),
    "MUL": _mul,
    "NEGATE": _negate,
    "RESCALE": _rescale,
    "ROUND": _exact("ROUND_EVEN"),
    "TABLE": _table,
}
