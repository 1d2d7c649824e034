"""Rows whose log-sum-exp is so large that FP32 rounds their total away, as under a bias of -1e9.

Such an lse still keeps exp(scores - lse) in range, but those weights no longer add up to 1. A call that has all of a
row's weight can add it up again. Nothing says how it is split among shards, so that is an error.
"""

import math

import ml_dtypes
import numpy as np

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import OWN, Formula, number, step
from vkaccel.lowering.operators.elementwise import evaluated, magnitude
from vkaccel.lowering.operators.faults import fail_if_any
from vkaccel.lowering.operators.reduction import reduce
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.views import View
from vkaccel.plan.specs import DType

# Below this magnitude, rounding an lse moves its row's weights by 2**-8 at most, as rounding the scores did. Masks of
# -1e4 and of FP16's least value stay below it.
_COARSE_LSE = 2**17
# Keys that are this far below the lse weigh nothing, however it was rounded.
_NEGLIGIBLE_GAP = 20

_CAUSE = (
    f"a row's lse is {_COARSE_LSE:,} or more in magnitude, as under a bias of -1e9, so FP32 has rounded its total away"
)
_WAY_OUT = "drop padding with mask= or a bias of -inf, or pass all the keys in one call"


def check_shards(planner: Planner, lses: View) -> None:
    """Fails if several shards have weight in a coarse row. `lses` is [..., shards]."""
    rows = lses.shape[:-1]
    largest, contenders = (planner.scratch(name, rows, FP32) for name in ("largest lse", "contenders"))
    # The floor keeps a row with no keys from subtracting infinities.
    reduce(planner, lses, "FLOAT_MAX", largest, step("FLOAT_MAX", OWN, _real(float(np.finfo(FP32).min))))
    gap = step("FLOAT_SUB", largest.with_axis(len(rows), lses.shape[-1]), lses)
    contends = step("TO_FLOAT", step("FLOAT_GREATER", _real(_NEGLIGIBLE_GAP), gap))
    reduce(planner, evaluated(planner, contends, lses.shape), "FLOAT_ADD", contenders, OWN)
    tied = step("AND", _is_coarse(largest), step("FLOAT_GREATER", contenders, _real(1)))
    fail_if_any(planner, tied, rows, f"{_CAUSE}, and its shards cannot be weighed against each other; {_WAY_OUT}")


class Renormalizer:
    """For the backward pass, which fills `totals` with the row sums of P = exp(scores - lse), and `sums` with P @ V."""

    def __init__(self, planner: Planner, v: View, lse: View) -> None:
        self._planner, self._v, self._lse = planner, v, lse
        self.totals = planner.scratch("total weights", lse.shape, FP32)
        self.sums = planner.scratch("weighted sums", (*lse.shape, v.shape[3]), FP32)

        has_weight = step("FLOAT_GREATER", self.totals, _real(math.exp(-_NEGLIGIBLE_GAP)))
        self._needs_all_keys = step("AND", _is_coarse(lse), has_weight)
        # Any other row may be a shard's, so its factor corrects no more than the rounding of its lse.
        applies = step("OR", self._needs_all_keys, step("FLOAT_GREATER", self._share_of_lse(2**-24), self._drift()))
        # What each row's weights are multiplied by.
        self.factor = step("SELECT", applies, step("RECIPROCAL", self.totals), _real(1))

    def check(self, grad: View, out: View, forward_type: DType) -> None:
        """Fails if a coarse row has weight both here and on other keys, unless its gradient is zero anyway."""
        planner, rows = self._planner, self._lse.shape
        # The rounding of the lse and of the scores explains a total only so far from 1.
        total_differs = step("FLOAT_GREATER", self._drift(), self._share_of_lse(2**-20))
        out_differs = step("FLOAT_GREATER", _largest(planner, self._excess_error(out, forward_type)), _real(0))
        has_gradient = step(
            "FLOAT_GREATER", _largest(planner, evaluated(planner, magnitude(grad), grad.shape)), _real(0)
        )
        partial = step("AND", self._needs_all_keys, step("OR", total_differs, out_differs))
        message = f"{_CAUSE}, and these keys alone do not give its out; {_WAY_OUT}"
        fail_if_any(planner, step("AND", partial, has_gradient), rows, message)

    def _drift(self) -> Formula:
        """How far the log-sum-exp of these keys is from the given one."""
        return magnitude(step("LOG", self.totals))

    def _share_of_lse(self, share: float) -> Formula:
        return step("FLOAT_MUL", magnitude(self._lse), _real(share))

    def _excess_error(self, out: View, forward_type: DType) -> View:
        """How far the renormalized weights are from giving `out`, beyond what rounding explains."""
        planner = self._planner
        found = step("FLOAT_DIV", self.sums, self.totals.with_axis(4, out.shape[4]))
        error = magnitude(step("FLOAT_SUB", found, out))

        columns = self._v.transposed((0, 1, 3, 2))
        largest_value = _largest(planner, evaluated(planner, magnitude(columns), columns.shape))
        largest_value = largest_value.with_axis(2).with_axis(2).broadcast(out.shape)
        # The forward pass may have rounded its weights otherwise. It stored `out`, which may have been cast since.
        from_weights = step("FLOAT_MUL", largest_value, _real(2**-10))
        types = [ml_dtypes.finfo(dtype) for dtype in (forward_type, out.dtype)]
        relative = step("FLOAT_MUL", magnitude(out), _real(max(float(info.eps) for info in types)))
        from_storing = step("FLOAT_ADD", relative, _real(max(float(info.smallest_subnormal) for info in types)))
        return evaluated(planner, step("FLOAT_SUB", error, step("FLOAT_ADD", from_weights, from_storing)), out.shape)


def _is_coarse(lse: View) -> Formula:
    return step("FLOAT_GREATER_EQUAL", magnitude(lse), _real(_COARSE_LSE))


def _largest(planner: Planner, terms: View) -> View:
    """The maximum along the last axis."""
    largest = planner.scratch("largest", terms.shape[:-1], FP32)
    reduce(planner, terms, "FLOAT_MAX", largest, OWN)
    return largest


def _real(value: float) -> Formula:
    return number(value, FP32)
