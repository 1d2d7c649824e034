"""ATTENTION_BACKWARD, as five matmuls for each chunk of the queries.

With P = exp(scores - lse) and dS = P * (grad_out @ v' - sum(grad_out * out)):
    dq = dS @ k * scale        dk' = q' @ dS * scale        dv' = grad_out' @ P        dbias = dS, summed
Only a chunk of P and dS exists at a time. The chunks add up in a fixed order, so every run gives the same bits.
A bias can make lse too coarse to normalize P. Each row of P then has a factor, and a sixth matmul checks that
the call has all of the row's keys: see coarse.py.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from vkaccel.graph.dtypes import FP32, INT32
from vkaccel.lowering.formula import OWN, Formula, Number, number, step, with_views
from vkaccel.lowering.operators.attention.coarse import Renormalizer
from vkaccel.lowering.operators.attention.operands import by_score, diagonal_of, grouped, scale_of
from vkaccel.lowering.operators.copying import dense, reshaped
from vkaccel.lowering.operators.elementwise import evaluate, evaluated
from vkaccel.lowering.operators.matmul import multiply_matrices
from vkaccel.lowering.operators.reduction import reduce
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import Box, View, whole
from vkaccel.plan.sizes import Span, round_up, sizes_of, span
from vkaccel.plan.specs import Shape, TensorSpec

# A chunk has about this many scores; or up to eight times more, to have enough rows for a matmul to run at full speed.
_CHUNK_SCORES, _LEAST_ROWS = {"cpu": 2**22, "gpu": 2**24}, 256
_TRANSPOSED = (0, 1, 3, 2)


def lower_attention_backward(node: Node) -> list[View]:
    planner, (k, v) = node.planner, node.inputs[2:4]
    (batch, heads, tokens, dim), (_, key_heads, keys, _) = node.inputs[1].shape, k.shape
    grad, q, out, lse = (grouped(node.inputs[i], key_heads) for i in (0, 1, 4, 5))
    scores = (batch, heads, tokens, keys)
    bias, mask = (by_score(planner, node.inputs[6 + i], i, scores, key_heads) for i in (0, 1))
    scale, diagonal = number(scale_of(node, dim), FP32), diagonal_of(node, tokens, keys)
    positions = planner.constant("positions", np.arange(max(tokens, keys), dtype=INT32))

    # Per row: its log-sum-exp, raised to infinity if it has no keys so that its weights are zero, and its delta.
    empty = step("FLOAT_EQUAL", lse, number(-math.inf, FP32))
    shifts = evaluated(planner, step("SELECT", empty, number(math.inf, FP32), lse), lse.shape)
    deltas = planner.scratch("deltas", lse.shape, FP32)
    reduce(planner, evaluated(planner, step("FLOAT_MUL", grad, out), out.shape), "FLOAT_ADD", deltas, OWN)

    k_across, v_across = (dense(planner, view.transposed(_TRANSPOSED)) for view in (k, v))
    dk_across, dv_across = (evaluated(planner, Number(0), view.shape) for view in (k_across, v_across))
    dq, wants_dbias = planner.scratch(*node.results[0]), node.results[3].name in planner.needed
    bias_shape = (1, 1, 1, 1, *node.results[3].shape)[-4:]
    dbias = evaluated(planner, Number(0), bias_shape) if wants_dbias else planner.scratch(*node.results[3])
    renormalizer = Renormalizer(planner, v, lse) if bias else None

    for rows in _chunks(q.shape[:4], keys, diagonal is not None, _CHUNK_SCORES[planner.limits.kernel_class]):
        seen = span(keys if diagonal is None else min(max(rows[2].stop + diagonal, 1), keys))
        shape = (*sizes_of(rows), seen.size)

        def of_rows(view: View, rows: Box = rows) -> View:
            return view.part((*rows, *whole(view.shape[4:])))

        def of_keys(view: View, axis: int, rows: Box = rows, seen: Span = seen) -> View:
            return view.part((*rows[:2], *whole(view.shape[2:]))).along(axis, seen)

        score: Formula = step("FLOAT_MUL", OWN, scale)
        score = step("FLOAT_ADD", score, bias.part((*rows, seen))) if bias else score
        weight: Formula = step("EXP", step("FLOAT_SUB", score, of_rows(shifts).with_axis(4, seen.size)))
        weight = step("SELECT", mask.part((*rows, seen)), weight, Number(0)) if mask else weight
        if diagonal is not None:
            token = positions.part([rows[2]]).with_axis(1).with_axis(2).broadcast(shape)
            ahead = step("INT_SUB", positions.part([seen]).broadcast(shape), token)
            weight = step("SELECT", step("INT_GREATER", ahead, Number(diagonal)), Number(0), weight)
        p, ds = (planner.scratch(name, shape, FP32) for name in ("weights", "score gradients"))
        excess = step("FLOAT_SUB", OWN, of_rows(deltas).with_axis(4, seen.size))
        q_rows, grad_rows = (_matrices(planner, of_rows(view)) for view in (q, grad))
        _multiply(planner, q_rows, of_keys(k_across, 3), p, weight)
        scaled_grad = grad_rows
        if renormalizer:  # the factor goes into what P multiplies, which spares rewriting P
            reduce(planner, p, "FLOAT_ADD", of_rows(renormalizer.totals), OWN)
            _multiply(planner, p, of_keys(v, 2), of_rows(renormalizer.sums), OWN)
            factor = evaluated(planner, with_views(renormalizer.factor, of_rows), shape[:4])
            excess = step("FLOAT_MUL", excess, factor.with_axis(4, seen.size))
            scaled = step("FLOAT_MUL", of_rows(grad), factor.with_axis(4, grad.shape[4]))
            scaled_grad = _matrices(planner, evaluated(planner, scaled, of_rows(grad).shape))
        _multiply(planner, grad_rows, of_keys(v_across, 3), ds, step("FLOAT_MUL", p, excess))
        _multiply(planner, ds, of_keys(k, 2), of_rows(grouped(dq, key_heads)), step("FLOAT_MUL", OWN, scale))
        for left, right, sums in ((q_rows, ds, of_keys(dk_across, 3)), (scaled_grad, p, of_keys(dv_across, 3))):
            _multiply(planner, left.transposed((0, 2, 1)), right, sums, step("FLOAT_ADD", OWN, sums))
        if wants_dbias:
            _add_up(planner, ds, grouped(dbias.broadcast(scores), key_heads).part((*rows, seen)))

    if renormalizer:
        renormalizer.check(grad, out, q.dtype)
    dk, dv = (dense(planner, view.transposed(_TRANSPOSED)) for view in (dk_across, dv_across))
    dk = _result(planner, step("FLOAT_MUL", dk, scale), node.results[1])
    dv, dbias = (
        view if view.dtype == spec.dtype else _result(planner, view, spec)
        for view, spec in ((dv, node.results[2]), (reshaped(planner, dbias, node.results[3].shape), node.results[3]))
    )
    return [dq, dk, dv, dbias]


def _chunks(shape: Shape, keys: int, causal: bool, most_scores: int) -> Iterator[Box]:
    """Of grouped rows. A group is never cut. Fewer tokens a chunk let a causal mask spare more of the keys."""
    _, heads, tokens, members = shape
    rows = max(most_scores // keys, min(_LEAST_ROWS, 8 * most_scores // keys), 1)
    token_count = min(rows, max(_LEAST_ROWS // 2, tokens * members // 8) if causal else rows) // members
    token_count = min(tokens, round_up(token_count, 32) if token_count > 32 else max(token_count, 1))
    head_count = max(1, rows // (token_count * members))
    counts = (max(1, head_count // heads), head_count, token_count, members)
    return product(*(span(size).pieces(count) for size, count in zip(shape, counts, strict=True)))


def _result(planner: Planner, formula: Formula, spec: TensorSpec) -> View:
    target = planner.scratch(*spec)
    evaluate(planner, formula, target)
    return target


def _matrices(planner: Planner, view: View) -> View:
    """One for each key head of each batch."""
    if len(view.shape) == 3:
        return view
    return reshaped(planner, view, (math.prod(view.shape[:2]), math.prod(view.shape[2:-1]), view.shape[-1]))


def _multiply(planner: Planner, a: View, b: View, target: View, formula: Formula) -> None:
    multiply_matrices(planner, _matrices(planner, a), _matrices(planner, b), (0, 0), target, formula)


def _add_up(planner: Planner, terms: View, sums: View) -> None:
    """Adds `terms` to `sums`, which has their shape, with strides of zero where it repeats."""
    for axis in reversed(range(len(terms.shape))):
        if sums.strides[axis] == 0 and terms.shape[axis] > 1:
            others = [other for other in range(len(terms.shape)) if other != axis]
            fewer = planner.scratch("gradient", terms.transposed(others).shape, FP32)
            reduce(planner, terms.transposed([*others, axis]), "FLOAT_ADD", fewer, OWN)
            terms, sums = fewer, sums.transposed(others)
    evaluate(planner, step("FLOAT_ADD", sums, terms), sums)
