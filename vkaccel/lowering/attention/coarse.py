"""Rows whose log-sum-exp is so large that FP32 rounds their total away, as under a bias of -1e9.

Such an lse still keeps exp(scores - lse) in range, but those weights no longer add up to 1. A call that has all of a
row's weight can add it up again. Nothing says how it is split among shards, so that is an error.
"""

import math

import numpy as np

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.copying import padded
from vkaccel.lowering.elementwise import evaluated, magnitude
from vkaccel.lowering.faults import fail_if_any
from vkaccel.lowering.formula import OWN, Formula, number, step
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.reduction import reduce
from vkaccel.lowering.views import View

# Below this magnitude, rounding an lse moves its row's weights by 2**-13 at most.
_COARSE_LSE = 4096
# Keys that are this far below the lse weigh nothing, however it was rounded.
_NEGLIGIBLE_GAP = 20
# The columns of V that are checked against `out`. With the ones that give the total, they fill a vector.
_CHECKED_COLUMNS = 3

_CAUSE = (
    f"a row's lse is {_COARSE_LSE} or more in magnitude, as under a bias of -1e9, so FP32 has rounded its total away"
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
    """For the backward pass, which fills `sums` with exp(scores - lse) @ `probes`: one pass over the scores."""

    def __init__(self, planner: Planner, v: View, lse: View) -> None:
        self._planner, self._lse = planner, lse
        self._columns = range(min(v.shape[3], _CHECKED_COLUMNS))
        self._v = v.along(3, self._columns)
        ones = _CHECKED_COLUMNS + 1 - len(self._columns)
        self.probes = padded(planner, self._v, [(0, 0), (0, 0), (0, 0), (0, ones)], 1)
        self.sums = planner.scratch("weighted sums", (*lse.shape, _CHECKED_COLUMNS + 1), FP32)

        self._total = self.sums.along(4, range(_CHECKED_COLUMNS, _CHECKED_COLUMNS + 1)).transposed(range(4))
        has_weight = step("FLOAT_GREATER", self._total, _real(math.exp(-_NEGLIGIBLE_GAP)))
        self._applies = step("AND", _is_coarse(lse), has_weight)
        # What each row's weights are multiplied by. An ordinary row may be a shard's, so it goes by its lse alone.
        self.factor = step("SELECT", self._applies, step("RECIPROCAL", self._total), _real(1))

    def check(self, grad: View, out: View) -> None:
        """Fails if a row that was renormalized has weight on other keys too, unless its gradient is zero anyway."""
        planner, rows = self._planner, self._lse.shape
        # The rounding of the lse and of the scores explains a total only so far from 1.
        rounding = step("FLOAT_MUL", magnitude(self._lse), _real(2**-20))
        total_differs = step("FLOAT_GREATER", magnitude(step("LOG", self._total)), rounding)
        out_differs = step("FLOAT_GREATER", _largest(planner, self._excess_error(out)), _real(0))
        has_gradient = step(
            "FLOAT_GREATER", _largest(planner, evaluated(planner, magnitude(grad), grad.shape)), _real(0)
        )
        partial = step("AND", self._applies, step("OR", total_differs, out_differs))
        message = f"{_CAUSE}, and these keys alone do not give its out; {_WAY_OUT}"
        fail_if_any(planner, step("AND", partial, has_gradient), rows, message)

    def _excess_error(self, out: View) -> View:
        """How far the renormalized weights are from giving `out`, beyond what rounding explains."""
        planner, given = self._planner, out.along(4, self._columns)
        found = step("FLOAT_DIV", self.sums.along(4, self._columns), self._total.with_axis(4, len(self._columns)))
        error = magnitude(step("FLOAT_SUB", found, given))

        columns = self._v.transposed((0, 1, 3, 2))
        largest_value = _largest(planner, evaluated(planner, magnitude(columns), columns.shape))
        largest_value = largest_value.with_axis(2).with_axis(2).broadcast(given.shape)
        # The forward pass may have rounded its weights otherwise, and `out` may have been through BF16.
        from_weights = step("FLOAT_MUL", largest_value, _real(2**-10))
        from_storing = step("FLOAT_MUL", magnitude(given), _real(2**-7))
        return evaluated(planner, step("FLOAT_SUB", error, step("FLOAT_ADD", from_weights, from_storing)), given.shape)


def _is_coarse(lse: View) -> Formula:
    return step("FLOAT_GREATER_EQUAL", magnitude(lse), _real(_COARSE_LSE))


def _largest(planner: Planner, terms: View) -> View:
    """The maximum along the last axis."""
    largest = planner.scratch("largest", terms.shape[:-1], FP32)
    reduce(planner, terms, "FLOAT_MAX", largest, OWN)
    return largest


def _real(value: float) -> Formula:
    return number(value, FP32)
