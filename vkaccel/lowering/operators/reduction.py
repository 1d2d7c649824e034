"""Reductions and ARGMAX, with reduce.comp."""

import math

import numpy as np

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import OWN, Formula, MicroProgram, Number, compiled, number, step, with_views
from vkaccel.lowering.launch import Launch, Operand, divisor, longest_run
from vkaccel.lowering.operators.copying import axes_of, copied
from vkaccel.lowering.operators.elementwise import extreme, family
from vkaccel.lowering.operators.sums import type_of
from vkaccel.lowering.planner import WORK_PER_BYTE, Node, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View, merged
from vkaccel.plan.plan import VECTOR_BYTES, Dispatch
from vkaccel.plan.sizes import (
    Span,
    ceil_div,
    hint,
    is_at_least,
    is_multiple,
    maximum,
    minimum,
    round_up,
    same,
    same_shape,
    span,
    usually_at_most,
)
from vkaccel.plan.specs import DType
from vkaccel.spirv import codes

_FLOAT_NEUTRALS = {"ADD": 0.0, "MUL": 1.0, "MAX": -np.inf, "MIN": np.inf, "MAX_NUMBER": np.nan, "MIN_NUMBER": np.nan}
# What a reduction starts from, as 64 bits.
NEUTRALS = {f"FLOAT_{name}": number(value, FP32).bits for name, value in _FLOAT_NEUTRALS.items()}
for _family, _bits in (("INT", 31), ("WIDE", 63)):
    NEUTRALS |= {
        f"{_family}_ADD": 0,
        f"{_family}_MUL": 1,
        f"{_family}_MAX": -(2**_bits),
        f"{_family}_MIN": 2**_bits - 1,
    }
_LEAST_RANKED = -(2**63) + 2**32 - 1  # for ARGMAX: the least term, at index 0


def opcode_of(node: Node) -> str:
    name, dtype = node.operator.kind.removeprefix("REDUCE_"), node.result.dtype
    opcodes = {"SUM": f"{family(dtype)}_ADD", "PRODUCT": f"{family(dtype)}_MUL", "ALL": "INT_MIN", "ANY": "INT_MAX"}
    return opcodes.get(name) or extreme(name, dtype, node.attribute("nan_mode"))


def lower_reduction(node: Node) -> View:
    x, axis, target = node.inputs[0], node.attribute("axis"), node.target()
    kept = [other for other in range(len(x.shape)) if other != axis]
    formula = with_views(node.finished(OWN), lambda view: view.transposed(kept))
    reduce(node.planner, x.transposed([*kept, axis]), opcode_of(node), target.transposed(kept), formula)
    return target


def lower_argmax(node: Node) -> View:
    x, axis, target = node.inputs[0], node.attribute("axis"), node.target()
    terms = x.transposed([*(other for other in range(len(x.shape)) if other != axis), axis])
    order = extreme("MAX", x.dtype, node.attribute("nan_mode"))
    reduce(node.planner, terms, "WIDE_MAX", target, step("XOR", OWN, Number(-1)), ranked_by=order)
    return target


def reduce(planner: Planner, terms: View, opcode: str, target: View, formula: Formula, ranked_by: str = "") -> None:
    """Combines the last axis of `terms`, whose other axes are the target's."""
    program = compiled(formula, target.dtype)
    count, stride, rank = terms.shape[-1], terms.strides[-1], len(target.shape)
    target, firsts, *operands = (
        view if view.shape else view.with_axis(0)
        for view in merged([target, terms.transposed(range(rank)), *program.operands])
    )
    terms, program = firsts.with_axis(len(firsts.shape), count, stride), program._replace(operands=tuple(operands))
    partial_type = type_of(opcode)
    room = planner.limits.least_range // 2
    if abs(stride) * terms.dtype.itemsize > room:  # no binding holds two terms
        terms = copied(planner, terms)

    while True:
        way = _Pass(planner, terms, room)
        if same(way.slices, 1):
            way.emit(opcode, ranked_by, target, program)
            return
        partial = way.partial_results(partial_type)
        way.emit(opcode, ranked_by, partial, compiled(OWN, partial_type))
        terms, ranked_by = partial, ""


class _Pass:
    def __init__(self, planner: Planner, terms: View, room: int) -> None:
        self._planner, self._terms = planner, terms
        *results, count = terms.shape
        size, stride = terms.dtype.itemsize, abs(hint(terms.strides[-1]))
        vector = max(4, VECTOR_BYTES // size)
        along = same(terms.strides[-1], 1) and (is_at_least(count, 2 * vector) or same_shape(results, [1]))
        self._span = vector if along else 0
        loads = ceil_div(count, self._span or 1)
        items = ceil_div(math.prod(results), 1 if along else longest_run([terms], results[-1]))

        # A slice must be deep enough to pay for its partial result, and there should be enough to keep the device busy.
        busy, shallowest = (256, 256) if planner.on_cpu else (2**17, 16)
        # A CPU prefetches only so many streams, which is what far-apart terms are.
        deepest = 128 if planner.on_cpu and stride * size > 256 else 4096
        self._block = minimum(32, ceil_div(loads, shallowest)) if along and not planner.on_cpu else 1
        reach = hint(self._block) * (self._span or stride or 1) * size
        deepest = max(2, min(deepest, room // reach, planner.limits.max_loop_trips - 1))
        depth = minimum(maximum(shallowest, ceil_div(loads * items, busy)), deepest)
        self._blocks = ceil_div(loads, depth * self._block)
        if usually_at_most(self._blocks * self._block, 1):
            self._block = self._blocks = 1
        self._depth = ceil_div(loads, self._blocks * self._block)
        self.slices = self._blocks * self._block

    def partial_results(self, dtype: DType) -> View:
        """With the slices as the last axis, though they may not lie that way."""
        *outer, last, _ = self._terms.shape
        name, rank = self._terms.storage.spec.name, len(outer)
        if self._span:
            return self._planner.scratch(name, (*outer, last, self.slices), dtype)
        aligned = self._planner.scratch(
            name, (*outer, self.slices, round_up(last, 16) if hint(last) > 64 else last), dtype
        )
        return aligned.along(-1, span(last)).transposed([*range(rank), rank + 1, rank])

    def emit(self, opcode: str, ranked_by: str, target: View, program: MicroProgram) -> None:
        planner, terms, rank = self._planner, self._terms, len(self._terms.shape) - 1
        neutral = _LEAST_RANKED if ranked_by else NEUTRALS[opcode]
        block_terms = self._block * self._depth * (self._span or 1)

        def build(box: Box) -> Dispatch:
            *results, blocks = box
            slices = Span(blocks.start * self._block, blocks.size * self._block)
            taken = span(terms.shape[-1]).part(blocks.start * block_terms, blocks.stop * block_terms)

            def arranged(view: View) -> View:
                view = view if len(view.shape) > rank else view.with_axis(rank, self.slices)
                view = view.part((*results, slices))
                return view.with_axis(rank + 1) if self._span else view.transposed([*range(rank - 1), rank, rank - 1])

            reach = terms.part((*results, taken))
            source = Operand(
                arranged(terms.along(-1, taken).transposed(range(rank))), reach, [self._span or terms.strides[-1]]
            )
            launch = Launch(planner, arranged(target), [source], program.with_views(arranged))
            constants = {"OPCODE": codes()[f"OP_{opcode}"], "RANKED_BY": codes().get(f"OP_{ranked_by}", 0)}
            constants |= {"SPAN": self._span, "RAGGED": not is_multiple(taken.size, self._span or 1)}
            parameters = {
                "runs": divisor(launch.runs),
                "slices": divisor(slices.size),
                "block": divisor(self._block),
                "terms": taken.size,
                "depth": self._depth,
                "term_stride": terms.strides[-1],
                "first_term": taken.start,
                "neutral": (neutral, neutral >> 32),
            }
            count, work = launch.rows * launch.runs, reach.nbytes * WORK_PER_BYTE
            return launch.items("reduce", count, constants, parameters, trips_each=self._depth, work=work)

        planner.emit([*axes_of(terms.shape[:-1]), Axis(self._blocks)], build)
