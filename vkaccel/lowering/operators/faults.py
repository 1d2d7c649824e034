"""Checks of values that only a run can make. They report through the status words, as kernels do for a bad index."""

from vkaccel.graph.dtypes import BOOL
from vkaccel.lowering.formula import OWN, Formula, Number, step
from vkaccel.lowering.operators.copying import reshaped
from vkaccel.lowering.operators.elementwise import evaluate, family, lower_elementwise
from vkaccel.lowering.operators.reduction import reduce
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import View
from vkaccel.plan.sizes import span
from vkaccel.plan.specs import Shape


def fail_if_any(planner: Planner, condition: Formula, shape: Shape, message: str) -> None:
    """Makes the run raise InputError if `condition` holds anywhere in `shape`."""
    flags = planner.scratch("faults", shape, BOOL)
    evaluate(planner, condition, flags)
    at = planner.fault(message)
    word = planner.status.along(0, span(at, at + 1)).transposed(())
    reduce(planner, reshaped(planner, flags, (flags.size,)), "INT_MAX", word, OWN)


def lower_integer_division(node: Node) -> View:
    planner, divisor = node.planner, node.inputs[1]
    if not (planner.is_constant(divisor) and planner.values(divisor).all()):
        is_zero = step(f"{family(divisor.dtype)}_EQUAL", divisor, Number(0))
        message = f"integer division by zero; the divisor {node.operator.inputs[1]!r} must hold no 0"
        fail_if_any(planner, is_zero, divisor.shape, message)
    return lower_elementwise(node)
