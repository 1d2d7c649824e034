"""MATMUL. shaders/include/matmul.glsl describes the layouts and constants."""

import math

import numpy as np

from vkaccel.graph.dtypes import FP32
from vkaccel.graph.ir import Operator, TensorSpec
from vkaccel.lowering.matmul_tiling import Product, choose_slice, choose_tiling
from vkaccel.lowering.packing import Packing, packed
from vkaccel.lowering.plan import Dispatch, Storage, ceil_div, padded, round_up
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis, Box

# On a CPU, packing at run time pays once an operand is read by this many tiles; sooner if its rows are not aligned.
_REUSE_TO_PACK = 16
_REUSE_TO_ALIGN = 4


def lower_matmul(planner: Planner, operator: Operator) -> None:
    a, b = (planner.graph.tensors[name] for name in operator.inputs[:2])
    product = Product(a.shape[0], a.shape[1], b.shape[2], a.shape[2])
    tiling = choose_tiling(product, planner.limits, planner.strict)
    rhs_reuse, lhs_reuse = ceil_div(product.m, tiling.rows), ceil_div(product.n, tiling.columns)
    on_cpu = tiling.kernel == "matmul_lanes"

    def fits(spec: TensorSpec, packing: Packing) -> bool:
        return padded(4 * math.prod(packing.shape(spec.shape))) <= planner.limits.max_allocation

    # Zeros after the last k add nothing to a sum, and spare the kernel its checks.
    whole_k = round_up(product.k, tiling.step)
    rows_of_a, panels_of_b = Packing(product.m, whole_k), Packing(whole_k, tiling.panel)
    pad_k = on_cpu and whole_k > product.k and min(lhs_reuse, rhs_reuse) >= _REUSE_TO_ALIGN
    if pad_k and fits(a, rows_of_a) and fits(b, panels_of_b):
        lhs, rhs = packed(planner, a.name, rows_of_a), packed(planner, b.name, panels_of_b)
        product, panel = product._replace(k=whole_k), tiling.panel
    else:
        panels_of_b = Packing(product.k, tiling.panel)
        pays = on_cpu and rhs_reuse >= (_REUSE_TO_ALIGN if product.n % 4 else _REUSE_TO_PACK)
        panel = (
            tiling.panel if tiling.panel and (pays or b.name in planner.graph.constants) and fits(b, panels_of_b) else 0
        )
        lhs, rhs = planner.storage(a.name), packed(planner, b.name, panels_of_b) if panel else planner.storage(b.name)
    _multiply(planner, product, lhs, rhs, planner.storage(operator.outputs[0]), panel)


def _multiply(planner: Planner, product: Product, lhs: Storage, rhs: Storage, result: Storage, panel: int) -> None:
    batch, m, n, k = product
    tiling = choose_tiling(product, planner.limits, planner.strict)
    depth = choose_slice(product, tiling, planner.limits, planner.strict)
    slices = ceil_div(k, depth)
    sums = result if slices == 1 else planner.scratch(result.spec.name, (slices, batch, m, n), FP32)

    def indices(matrix: int, row: int, column: int, at: int) -> tuple[int, int, int]:
        """Where one term's factors and its sum lie."""
        pitch = panel or n
        in_rhs = ((matrix * ceil_div(n, pitch) + column // pitch) * k + at) * pitch + column % pitch
        return (matrix * m + row) * k + at, in_rhs, ((at // depth * batch + matrix) * m + row) * n + column

    def build(box: Box) -> Dispatch:
        matrices, rows, columns, ks = box
        firsts, lasts = indices(*(span[0] for span in box)), indices(*(span[-1] for span in box))
        windows = tuple(
            planner.window(storage, first, last + 1, written=index == 2)
            for index, (storage, first, last) in enumerate(zip((lhs, rhs, sums), firsts, lasts, strict=True))
        )
        kernel = planner.kernel(
            tiling.kernel,
            BATCH=batch,
            M=m,
            N=n,
            K=k,
            SLICE=depth,
            PANEL=panel,
            RAGGED=bool(ks.start % tiling.step or ks.stop % tiling.step),
            RESUME=ks.start % depth != 0,
            LHS_ALIGNED=k % 4 == ks.start % 4 == ks.stop % 4 == 0,
            **tiling.constants,
        )
        part = Product(len(matrices) * ceil_div(len(ks), depth), len(rows), len(columns), min(len(ks), depth))
        trips = ceil_div(part.k, tiling.step)
        terms = tiling.tiles(part) * tiling.rows * tiling.columns * trips * tiling.step
        traffic = 4 * part.batch * (part.m * part.k + part.k * part.n + part.m * part.n)
        push = (*(span.start for span in box), *(span.stop for span in box), *(w.first_element for w in windows))
        return Dispatch(kernel, windows, push, tiling.workgroups(part), trips, 2 * terms + traffic * WORK_PER_BYTE)

    k_grains = (tiling.step, 1) if slices == 1 else (depth, tiling.step, 1)
    planner.emit([Axis(batch), Axis(m, (tiling.rows, 1)), Axis(n, (tiling.columns,)), Axis(k, k_grains)], build)
    if slices > 1:  # a row of ones times the slices' sums adds them up
        ones = planner.constant(("ones", FP32, slices), "ones", lambda: np.ones(slices, FP32))
        _multiply(planner, Product(1, 1, batch * m * n, slices), ones, sums, result, panel=0)
