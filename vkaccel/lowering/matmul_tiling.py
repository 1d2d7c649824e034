"""Chooses the matrix-multiply kernel and its tile for a shape and a device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkaccel.lowering.limits import INT64, SHUFFLE, DeviceLimits
from vkaccel.lowering.plan import VECTOR_BYTES, ceil_div, round_up
from vkaccel.lowering.planner import Planner


class Product(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Tiling:
    kernel: str
    constants: Mapping[str, int]
    rows: int  # of one tile
    columns: int
    step: int  # how far along k one trip of the kernel's loop goes
    panel: int  # the width that constant weights are packed to; 0 leaves them as they are
    load: int = 4  # the elements of lhs that an invocation loads at once
    tiles_per_workgroup: int = 0  # where tiles are numbered in one line; 0 where the workgroups form a grid

    def tiles(self, product: Product) -> int:
        return product.batch * ceil_div(product.m, self.rows) * ceil_div(product.n, self.columns)

    def workgroups(self, product: Product) -> tuple[int, int, int]:
        if self.tiles_per_workgroup:
            return ceil_div(self.tiles(product), self.tiles_per_workgroup), 1, 1
        return ceil_div(product.n, self.columns), ceil_div(product.m, self.rows), product.batch


# Fewer workgroups than this leave part of a device idle.
_BUSY_WORKGROUPS = {"cpu": 16, "gpu": 256}
# A slice of k must take enough trips to pay for storing its sums and adding them up.
_MIN_SLICE_TRIPS = {"cpu": 512, "gpu": 16}


def steadied(product: Product, planner: Planner) -> Product:
    """The product to choose for. Where shapes vary, M takes few values, so that a new one rarely needs a pipeline."""
    if not planner.shapes_vary or product.m == 1:
        return product
    return product._replace(m=128 if planner.on_cpu else 8 if product.m <= 8 else 128 if product.m <= 1024 else 4096)


def choose_tiling(product: Product, planner: Planner, wide: bool, stretch: int) -> Tiling:
    """`wide` sums have 64 bits. A row of lhs comes in contiguous stretches, each filled up to whole loads."""
    tiling = _fitted(steadied(product, planner), planner.limits, planner.strict, wide, stretch, planner.shapes_vary)
    # With one width of panel, every M uses the same copy of the weights.
    return replace(tiling, panel=64 * (product.n >= 64)) if planner.shapes_vary and not planner.on_cpu else tiling


def _fitted(product: Product, limits: DeviceLimits, strict: bool, wide: bool, stretch: int, narrow: bool) -> Tiling:
    if limits.kernel_class == "cpu":
        lanes = limits.lanes
        if {SHUFFLE, INT64} <= limits.features and (product.n > lanes or (product.n > 1 and product.m >= 2 * lanes)):
            return _lanes(product, lanes, wide, stretch, 1 if narrow else 4)
        return _thin(product, invocations=lanes, sharers=1)
    if min(product.m, product.n) > 8:
        return _tiles(product, limits)
    invocations = min(128, limits.max_invocations, *limits.max_workgroup_size)
    # Enough of a workgroup stays side by side on one row of rhs for its loads to coalesce.
    most = min(invocations // min(8, _power_of_two(ceil_div(product.n, 4))), _power_of_two(ceil_div(product.k, 16)))
    return _thin(product, invocations, sharers=1 if strict or wide else most)


def choose_slice(product: Product, tiling: Tiling, limits: DeviceLimits, strict: bool) -> int:
    """How much of k one workgroup sums. Less than all of it keeps the device busy on a product with few results."""
    x, y, z = tiling.workgroups(product)
    workgroups = tiling.tiles(product) / tiling.tiles_per_workgroup if tiling.tiles_per_workgroup else x * y * z
    slices = min(
        int(_BUSY_WORKGROUPS[limits.kernel_class] / workgroups),
        product.k // (tiling.step * _MIN_SLICE_TRIPS[limits.kernel_class]),
        limits.max_allocation // (8 * product.batch * product.m * product.n),
    )
    return product.k if strict or slices < 2 else round_up(ceil_div(product.k, slices), tiling.step)


def choose_burst(product: Product, tiling: Tiling, steps: int) -> int:
    """The rows that matmul_lanes finishes in one trip. All at once runs a little faster, but compiles more slowly."""
    rows, vectors = tiling.constants["ROWS"], tiling.constants["VECTORS"]
    if steps <= (4 if math.prod(product) >= 5 * 10**7 else 1):
        return rows
    return max(size for size in range(1, rows + 1) if rows % size == 0 and (size == 1 or size * vectors <= 4))


def _lanes(product: Product, lanes: int, wide: bool, stretch: int, most_vectors: int) -> Tiling:
    # A larger tile shares out the cost of loads, but its code is slower to compile and to fetch.
    quads = 32 if min(product.m, product.n, product.k) >= 256 and not wide else 16
    load = 8 if round_up(stretch, 8) <= 1.1 * round_up(stretch, 4) else 4

    def tiling(rows: int, vectors: int, down: bool) -> Tiling:
        step = 2 * load if quads == 32 and load == 8 and not down else load
        constants = {"LANES": lanes, "ROWS": rows, "VECTORS": vectors, "STEP": step, "DOWN": down}
        height, width = (rows * lanes, 4 * vectors) if down else (rows, 4 * vectors * lanes)
        return Tiling("matmul_lanes", constants, height, width, step, panel=width, load=load)

    def cost(tiling: Tiling) -> float:
        """Lanes down the rows fit any number of columns, but each sum costs about a quarter more."""
        return tiling.tiles(product) * tiling.rows * tiling.columns * (1.25 if tiling.constants["DOWN"] else 1)

    rows, vectors = _even_share(product.m, quads), _even_share(ceil_div(product.n, 4), 6)
    across = tiling(rows, _even_share(ceil_div(product.n, 4 * lanes), min(most_vectors, max(1, quads // rows))), False)
    down = tiling(_even_share(ceil_div(product.m, lanes), min(6, 18 // vectors)), vectors, True)
    return min(across, down, key=cost)


def _thin(product: Product, invocations: int, sharers: int) -> Tiling:
    rows = _even_share(product.m, 8 if product.m <= 8 or product.n > 1 else 4)
    blocks = invocations // sharers
    constants = {"BLOCKS": blocks, "SHARERS": sharers, "ROWS": rows}
    panel = 4 * blocks if product.n >= 32 * blocks else 0
    return Tiling("matmul_thin", constants, rows, 4, 4 * sharers, panel, tiles_per_workgroup=blocks)


def _tiles(product: Product, limits: DeviceLimits) -> Tiling:
    """The candidate that should finish first, counting padding, idle workgroups and traffic through shared memory."""

    def cost(tiling: Tiling) -> float:
        area = tiling.rows * tiling.columns
        per_invocation = 4 * tiling.constants["ROW_QUADS"], 4 * tiling.constants["COLUMN_QUADS"]
        loads = sum(2 / size for size in per_invocation) + 16 / tiling.rows + 16 / tiling.columns
        return max(tiling.tiles(product), _BUSY_WORKGROUPS["gpu"] // 2) * area * (1 + loads)

    candidates = []
    for across, down, column_quads, row_quads in _TILE_SHAPES:
        rows, columns = down * row_quads * 4, across * column_quads * 4
        step = 16 if product.k > 8 and 4 * (rows + 2 + columns) * VECTOR_BYTES <= limits.max_shared_bytes else 8
        constants = {"ACROSS": across, "DOWN": down, "COLUMN_QUADS": column_quads, "ROW_QUADS": row_quads, "STEP": step}
        if across * down <= limits.max_invocations:
            candidates.append(Tiling("matmul_tiles", constants, rows, columns, step, panel=columns))
    return min(candidates, key=cost)


# Invocations across and down a workgroup, and the 4 x 4 blocks across and down that each of them sums.
_TILE_SHAPES = [(16, 16, 2, 2), (16, 8, 2, 2), (8, 16, 2, 2), (16, 8, 1, 2), (8, 8, 1, 1), (16, 4, 1, 1), (4, 16, 1, 1)]


def _even_share(total: int, most: int) -> int:
    """The smallest part that covers `total` in as few parts as `most` would."""
    return ceil_div(total, ceil_div(total, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
