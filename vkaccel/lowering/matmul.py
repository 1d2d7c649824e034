"""MATMUL. shaders/include/matmul.glsl describes the layouts and constants."""

import numpy as np

from vkaccel.graph.dtypes import FP32, Array
from vkaccel.graph.ir import Operator
from vkaccel.lowering.matmul_tiling import Product, choose_slice, choose_tiling
from vkaccel.lowering.plan import Dispatch, Storage, ceil_div
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis, Box


def lower_matmul(planner: Planner, operator: Operator) -> None:
    lhs, rhs = operator.inputs[:2]
    batch, m, k = planner.graph.tensors[lhs].shape
    product = Product(batch, m, planner.graph.tensors[rhs].shape[2], k)
    panel = choose_tiling(product, planner.limits, planner.strict).panel
    # Packing pads the last panel, which must not push the weights past what the device can allocate.
    fits = panel and 4 * batch * k * (product.n + panel) < planner.limits.max_allocation - 128
    if rhs in planner.graph.constants and fits:
        weights = planner.constant((rhs, panel), rhs, lambda: _packed(planner.graph.constants[rhs], panel))
    else:
        weights, panel = planner.storage(rhs), 0
    _multiply(planner, product, planner.storage(lhs), weights, planner.storage(operator.outputs[0]), panel)


def _packed(weights: Array, panel: int) -> Array:
    """[batch, K, N] as [batch, panels, K, panel], so that a workgroup reads one contiguous stream."""
    batch, k, n = weights.shape
    if n % panel:
        weights = np.pad(weights, ((0, 0), (0, 0), (0, -n % panel)))
    return weights.reshape(batch, k, -1, panel).transpose(0, 2, 1, 3)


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
