"""The matrix-multiply core, and MATMUL on it. shaders/include/matmul.glsl describes the layouts and constants."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from vkaccel.graph.dtypes import INT48
from vkaccel.lowering.formula import OWN, Formula, MicroProgram, compiled, views_in, with_views
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.operators.copying import padded, reshaped, with_contiguous_rows
from vkaccel.lowering.operators.elementwise import evaluate
from vkaccel.lowering.operators.panels import Panels, panels
from vkaccel.lowering.operators.reduction import reduce
from vkaccel.lowering.operators.sums import accumulate, addition, zero_points
from vkaccel.lowering.planner import WORK_PER_BYTE, Node, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.targets.matmul import (
    Factors,
    MatmulShape,
    Tiling,
    accumulator_type,
    bucketed,
    choose_burst,
    choose_slice,
    choose_tiling,
)
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import Span, ceil_div, hint, is_multiple, is_static, minimum, round_up, same, sizes_of, span
from vkaccel.plan.specs import DType
from vkaccel.spirv import codes

# On a CPU, packing at run time pays once an operand is read by this many tiles; sooner if its rows are not aligned.
_REUSE_TO_PACK = 16
_REUSE_TO_ALIGN = 4


class Loader(NamedTuple):
    operand: Operand
    constants: dict[str, int]
    parameters: dict[str, Any]


class Lhs(Protocol):
    """The left operand. Its rows may be counted by several axes."""

    @property
    def dtype(self) -> DType: ...

    @property
    def k_grain(self) -> int:
        """k can be cut at multiples of this."""

    def loader(self, matrices: Span, rows: Box, ks: Span) -> Loader: ...


@dataclass(frozen=True)
class Matrices:
    view: View  # [batch, M, K]
    load: int
    k_grain: int = 1

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def loader(self, matrices: Span, rows: Box, ks: Span) -> Loader:
        part = self.view.part((matrices, *rows, ks))
        strides = part.pitches[:2]
        parameters = dict(zip(("lhs_batch_stride", "lhs_row_stride"), strides, strict=True))
        return Loader(Operand(part.transposed(()), part, [self.load, *strides]), {}, parameters)


def lower_matmul(node: Node) -> View:
    target = node.target()
    multiply_matrices(
        node.planner,
        node.inputs[0],
        node.inputs[1],
        zero_points(node, 2, 3),
        target,
        node.finished(OWN),
        specialized=not node.planner.shapes_vary,
    )
    return target


def multiply_matrices(
    planner: Planner,
    a: View,
    b: View,
    zeros: tuple[int, ...],
    target: View,
    formula: Formula,
    specialized: bool = False,
) -> None:
    """The target, and the tensors of the formula, may have any shape that lists the results in order."""
    shape = MatmulShape(a.shape[0], a.shape[1], b.shape[2], a.shape[2])
    if not all(view.reshaped(shape[:3]) for view in (target, *views_in(formula))):
        sums = planner.scratch(target.storage.spec.name, target.shape, accumulator_type(a.dtype))
        multiply_matrices(planner, a, b, zeros, sums, OWN)
        evaluate(planner, with_views(formula, lambda view: view, own=sums), target)
        return
    target = reshaped(planner, target, shape[:3])
    formula = with_views(formula, lambda view: reshaped(planner, view, shape[:3]))
    tiling = choose_tiling(shape, planner, Factors((a.dtype, b.dtype), zeros, shape.k))
    typical = MatmulShape(
        *(own if is_static(own) else x for own, x in zip(shape, bucketed(shape, planner), strict=True))
    )
    rhs_reuse, lhs_reuse = ceil_div(typical.m, tiling.rows), ceil_div(typical.n, tiling.columns)
    on_cpu = tiling.kernel == "matmul_lanes"
    pays_to_pack = on_cpu and rhs_reuse >= (_REUSE_TO_PACK if is_multiple(shape.n, 4) else _REUSE_TO_ALIGN)
    pays_to_fill = on_cpu and min(lhs_reuse, rhs_reuse) >= _REUSE_TO_ALIGN and is_static(shape.k)
    roomy = 2 * max(hint(a.nbytes), hint(b.nbytes)) < planner.limits.max_allocation
    # Zeros after the last k add nothing to a sum, and spare the kernel its checks.
    spare = -shape.k % tiling.step if pays_to_fill and roomy else 0
    lhs = Matrices(
        with_contiguous_rows(planner, padded(planner, a, [(0, 0), (0, 0), (0, spare)], zeros[0])), tiling.load
    )
    rhs = panels(planner, b, tiling, pays_to_pack, spare, zeros[1])
    multiply(planner, tiling, lhs, rhs, zeros, target, formula, specialized)


def multiply(
    planner: Planner,
    tiling: Tiling,
    lhs: Lhs,
    packing: Panels,
    zeros: tuple[int, ...],
    result: View,
    formula: Formula,
    specialized: bool = False,
) -> None:
    """`result` is [batch, ..., N]. A `specialized` kernel is compiled for just these sizes."""
    batch, *row_axes, n = result.shape
    rhs, whole = packing.view, MatmulShape(batch, math.prod(row_axes), n, packing.k)
    depth, sums = choose_slice(whole, tiling, planner.limits, planner.strict), accumulator_type(lhs.dtype)
    sliced, packed = not same(depth, whole.k), not same(rhs.shape[1], 1) or packing.depth > 1

    def emit(target: View, program: MicroProgram, may_cut: bool) -> None:
        def build(box: Box) -> Dispatch:
            matrices, *rows, columns, ks = box
            taken = span(ks.start // depth, ceil_div(ks.stop, depth))

            def part(view: View) -> View:
                return (view if sliced else view.with_axis(1)).part((matrices, taken, *rows, columns))

            width = rhs.shape[3]
            across = (
                (span(columns.start // width, ceil_div(columns.stop, width)), span(width))
                if packed
                else (span(1), columns)
            )
            right = rhs.part((matrices, across[0], span(ks.start, round_up(ks.stop, packing.depth)), across[1]))
            strides = right.pitches[:3]
            # A single column is read along k.
            is_vector = tiling.kernel == "matmul_thin" and not planner.strict and same(n, 1) and same(strides[2], 1)
            left = lhs.loader(matrices, tuple(rows), ks)
            sources = [
                left.operand,
                Operand(
                    right.transposed(()),
                    right,
                    [4, strides[0]] if is_vector else [4 * packing.depth, *strides[:2], strides[2] * packing.depth],
                ),
            ]
            launch = Launch(planner, part(target), sources, program.with_views(part), run=4)

            own = MatmulShape(matrices.size, math.prod(sizes_of(rows)), columns.size, ks.size)
            constants = {
                "OPCODE": codes()[f"OP_{addition(sums)}"],
                "SLICED": not same(taken.size, 1),
                **left.constants,
                **tiling.constants,
            }
            constants |= {"RAGGED": not is_multiple(own.k, tiling.step), "RESUME": not is_multiple(ks.start, depth)}
            constants |= {"RHS_DEPTH": packing.depth}
            if tiling.kernel == "matmul_lanes":
                constants["BURST"] = choose_burst(bucketed(whole, planner), tiling, len(program.steps))
                constants["FUSES"] = planner.limits.fuses_multiply_add
            constants |= {"RHS_IS_VECTOR": True} if is_vector else {}
            constants |= dict(zip(("BATCH", "M", "N", "K"), whole, strict=True)) if specialized and own == whole else {}
            parameters = {
                **dict(zip(("batches", "m", "n", "k"), own, strict=True)),
                **dict(zip(("rhs_batch_stride", "rhs_panel_stride", "rhs_k_stride"), strides, strict=True)),
                "slices": divisor(taken.size),
                "slice_depth": depth,
                "panel": divisor(round_up(right.shape[3], 4)),
                "zero_points": zeros,
                **left.parameters,
            }
            each = own._replace(batch=own.batch * taken.size, k=minimum(own.k, depth))
            trips = ceil_div(each.k, tiling.step)
            terms = tiling.tiles(each) * tiling.rows * tiling.columns * trips * tiling.step
            work = 2 * terms * (4 if sums == INT48 else 1) + (left.operand.reach.nbytes + right.nbytes) * WORK_PER_BYTE
            dispatch = launch.dispatch(tiling.kernel, constants, parameters, tiling.workgroups(each), trips, work)
            return replace(dispatch, flops=2 * math.prod(own))

        # A cut along k falls between slices if it can, and else between the kernel's steps.
        k_grains = (*[depth] * sliced, tiling.step, max(lhs.k_grain, packing.depth)) if may_cut else ()
        last_rows = Axis(row_axes[-1], (tiling.rows, 1) if may_cut else (tiling.rows,))
        column_axis = Axis(n, (math.lcm(rhs.shape[3], tiling.columns) if packed else tiling.columns,))
        planner.emit([Axis(batch), *map(Axis, row_axes[:-1]), last_rows, column_axis, Axis(whole.k, k_grains)], build)

    if not sliced:
        accumulate(planner, result, formula, sums, emit)
        return
    partial = planner.scratch(result.storage.spec.name, (batch, ceil_div(whole.k, depth), *row_axes, n), sums)
    emit(partial, compiled(OWN, sums), True)
    reduce(planner, partial.transposed([0, *range(2, len(partial.shape)), 1]), addition(sums), result, formula)
