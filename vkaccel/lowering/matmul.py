"""The matrix-multiply core, and MATMUL on it. shaders/include/matmul.glsl describes the layouts and constants."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from vkaccel.graph.dtypes import INT48, DType
from vkaccel.lowering.copying import dense, padded, reshaped, with_contiguous_rows
from vkaccel.lowering.elementwise import evaluate
from vkaccel.lowering.formula import OWN, Formula, MicroProgram, compiled, views_in, with_views
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.matmul_tiling import Factors, Product, Tiling, choose_burst, choose_slice, choose_tiling, steadied
from vkaccel.lowering.plan import Dispatch, ceil_div, round_up
from vkaccel.lowering.planner import WORK_PER_BYTE, Node, Planner
from vkaccel.lowering.reduction import reduce
from vkaccel.lowering.split import Axis
from vkaccel.lowering.sums import accumulate, addition, product_type, zero_points
from vkaccel.lowering.views import Box, View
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

    def loader(self, matrices: range, rows: Box, ks: range) -> Loader: ...


@dataclass(frozen=True)
class Matrices:
    view: View  # [batch, M, K]
    load: int
    k_grain: int = 1

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    def loader(self, matrices: range, rows: Box, ks: range) -> Loader:
        part = self.view.part((matrices, *rows, ks))
        strides = [stride * (size > 1) for size, stride in zip(part.shape[:2], part.strides[:2], strict=True)]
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
    product = Product(a.shape[0], a.shape[1], b.shape[2], a.shape[2])
    if not all(view.reshaped(product[:3]) for view in (target, *views_in(formula))):
        sums = planner.scratch(target.storage.spec.name, target.shape, product_type(a.dtype))
        multiply_matrices(planner, a, b, zeros, sums, OWN)
        evaluate(planner, with_views(formula, lambda view: view, own=sums), target)
        return
    target = reshaped(planner, target, product[:3])
    formula = with_views(formula, lambda view: reshaped(planner, view, product[:3]))
    tiling = choose_tiling(product, planner, Factors((a.dtype, b.dtype), zeros, product.k))
    rhs_reuse, lhs_reuse = ceil_div(product.m, tiling.rows), ceil_div(product.n, tiling.columns)
    on_cpu = tiling.kernel == "matmul_lanes"
    roomy = 2 * max(a.nbytes, b.nbytes) < planner.limits.max_allocation
    pack = on_cpu and rhs_reuse >= (_REUSE_TO_ALIGN if product.n % 4 else _REUSE_TO_PACK)
    if on_cpu and roomy and min(lhs_reuse, rhs_reuse) >= _REUSE_TO_ALIGN and (spare := -product.k % tiling.step):
        # Zeros after the last k add nothing to a sum, and spare the kernel its checks.
        a = padded(planner, a, [(0, 0), (0, 0), (0, spare)], zeros[0])
        b = padded(planner, b, [(0, 0), (0, spare), (0, 0)], zeros[1])
    lhs = Matrices(with_contiguous_rows(planner, a), tiling.load)
    multiply(planner, tiling, lhs, panels(planner, b, tiling, pack), zeros, target, formula, specialized)


class Panels(NamedTuple):
    view: View  # [batch, panels, K, columns]
    k: int  # before any filling up
    depth: int = 1  # RHS_DEPTH


def panels(planner: Planner, rhs: View, tiling: Tiling, pays: bool) -> Panels:
    """Of [batch, K, N]. Packed into panels, it gives a workgroup one aligned stream."""
    (batch, k, n), width, constant = rhs.shape, tiling.panel, planner.is_constant(rhs)
    count = ceil_div(n, width or n)
    fits = batch * count * k * width * rhs.dtype.itemsize < planner.limits.max_allocation // 2
    if not (width and fits and (pays or constant or rhs.strides[2] != 1)):
        return Panels(with_contiguous_rows(planner, rhs).with_axis(1), k)
    if not constant:  # the columns past the last are never stored, so they may hold whatever lies there
        filled = reshaped(planner, rhs.along(2, range(count * width)), (batch, k, count, width))
        return Panels(dense(planner, filled.transposed((0, 2, 1, 3))), k)
    depth = 4 // rhs.dtype.itemsize if tiling.constants.get("DOWN") is False else 1
    filled = padded(planner, rhs, [(0, 0), (0, -k % depth), (0, -n % width)])
    grouped = reshaped(planner, filled, (batch, ceil_div(k, depth), depth, count, width // 4, 4)).transposed(
        (0, 3, 1, 4, 2, 5)
    )
    return Panels(reshaped(planner, dense(planner, grouped), (batch, count, filled.shape[1], width)), k, depth)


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
    rhs, whole = packing.view, Product(batch, math.prod(row_axes), n, packing.k)
    depth, sums = choose_slice(whole, tiling, planner.limits, planner.strict), product_type(lhs.dtype)
    slices, packed = ceil_div(whole.k, depth), rhs.shape[1] > 1 or packing.depth > 1

    def emit(target: View, program: MicroProgram, may_cut: bool) -> None:
        def build(box: Box) -> Dispatch:
            matrices, *rows, columns, ks = box
            taken = range(ks.start // depth, ceil_div(ks.stop, depth))

            def part(view: View) -> View:
                return (view if slices > 1 else view.with_axis(1)).part((matrices, taken, *rows, columns))

            width = rhs.shape[3]
            across = (
                (range(columns.start // width, ceil_div(columns.stop, width)), range(width))
                if packed
                else (range(1), columns)
            )
            right = rhs.part((matrices, across[0], range(ks.start, round_up(ks.stop, packing.depth)), across[1]))
            strides = [stride * (size > 1) for size, stride in zip(right.shape[:3], right.strides[:3], strict=True)]
            # A single column is read along k.
            is_vector = tiling.kernel == "matmul_thin" and not planner.strict and n == 1 and strides[2] == 1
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

            own = Product(len(matrices), math.prod(map(len, rows)), len(columns), len(ks))
            constants = {
                "OPCODE": codes()[f"OP_{addition(sums)}"],
                "SLICED": len(taken) > 1,
                **left.constants,
                **tiling.constants,
            }
            constants |= {"RAGGED": own.k % tiling.step != 0, "RESUME": ks.start % depth != 0}
            constants |= {"RHS_DEPTH": packing.depth}
            if tiling.kernel == "matmul_lanes":
                constants["BURST"] = choose_burst(steadied(whole, planner), tiling, len(program.steps))
                constants["FUSES"] = planner.limits.fuses_multiply_add
            constants |= {"RHS_IS_VECTOR": True} if is_vector else {}
            constants |= dict(zip(("BATCH", "M", "N", "K"), whole, strict=True)) if specialized and own == whole else {}
            parameters = {
                **dict(zip(("batches", "m", "n", "k"), own, strict=True)),
                **dict(zip(("rhs_batch_stride", "rhs_panel_stride", "rhs_k_stride"), strides, strict=True)),
                "slices": divisor(len(taken)),
                "slice_depth": depth,
                "panel": divisor(round_up(right.shape[3], 4)),
                "zero_points": zeros,
                **left.parameters,
            }
            each = own._replace(batch=own.batch * len(taken), k=min(own.k, depth))
            trips = ceil_div(each.k, tiling.step)
            terms = tiling.tiles(each) * tiling.rows * tiling.columns * trips * tiling.step
            work = 2 * terms * (4 if sums == INT48 else 1) + (left.operand.reach.nbytes + right.nbytes) * WORK_PER_BYTE
            dispatch = launch.dispatch(tiling.kernel, constants, parameters, tiling.workgroups(each), trips, work)
            return replace(dispatch, flops=2 * math.prod(own))

        k_grains = (depth, tiling.step, max(lhs.k_grain, packing.depth))[slices == 1 :] if may_cut else ()
        last_rows = Axis(row_axes[-1], (tiling.rows, 1) if may_cut else (tiling.rows,))
        column_axis = Axis(n, (math.lcm(rhs.shape[3], tiling.columns) if packed else tiling.columns,))
        planner.emit([Axis(batch), *map(Axis, row_axes[:-1]), last_rows, column_axis, Axis(whole.k, k_grains)], build)

    if slices == 1:
        accumulate(planner, result, formula, sums, emit)
        return
    partial = planner.scratch(result.storage.spec.name, (batch, slices, *row_axes, n), sums)
    emit(partial, compiled(OWN, sums), True)
    reduce(planner, partial.transposed([0, *range(2, len(partial.shape)), 1]), addition(sums), result, formula)
