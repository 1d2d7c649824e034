"""Rewrites that keep the cost of shaders/include/division.glsl out of softmax, the normalizations and GELU."""

from dataclasses import replace

import numpy as np

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import Formula, Number, Step, number, step
from vkaccel.plan.sizes import is_static


def with_cheaper_division(formula: Formula, row_length: int) -> Formula:
    """Rewrites the last steps of a formula."""
    match formula:
        # These give the same bits, but divide once for each row.
        case Step("FLOAT_DIV", (Step("TOTAL") as total, Number() as count)) if _value(count) == row_length:
            return replace(total, opcode="MEAN")
        case Step("RECIPROCAL", (Step("TOTAL") as total,)):
            return replace(total, opcode="RECIPROCAL_TOTAL")
        # These results are inexact anyway, and the error stays within a few ULP.
        case Step("FLOAT_DIV", (x, Step("SQRT", (variance,)))) if _is_variance(variance):
            return step("FLOAT_MUL", x, step("RSQRT", variance))
        case Step("RECIPROCAL", (Step("SQRT", (variance,)),)) if _is_variance(variance):
            return step("RSQRT", variance)
        case Step("ERF", (Step("FLOAT_DIV", (x, Number() as divisor)),)) if 2**-126 <= abs(_value(divisor)) <= 2**126:
            return step("ERF", step("FLOAT_MUL", x, number(1 / _value(divisor), FP32)))
    return formula


def _is_variance(formula: Formula) -> bool:
    """Whether it is a mean plus an epsilon, as in LayerNorm and RMSNorm."""
    match formula:
        case Step("FLOAT_ADD", (Step("MEAN"), Number())):
            return True
    return False


def _value(immediate: Number) -> float:
    return float(np.uint32(immediate.bits % 2**32).view(FP32)) if is_static(immediate.bits) else np.nan
