"""Chooses the matrix-multiply kernel and its tile for a shape and a device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkaccel.graph.dtypes import FP8E4M3, FP8E5M2, FP16, INT4, INT8, INT48, UINT8, DType
from vkaccel.lowering.limits import DeviceLimits, MatrixShape
from vkaccel.lowering.plan import VECTOR_BYTES, ceil_div, round_up
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.sums import product_type


class Product(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Factors(NamedTuple):
    dtypes: tuple[DType, DType]
    zero_points: tuple[int, ...]
    stretch: int  # a row of lhs comes in contiguous stretches of this length, each filled up to whole loads

    @property
    def wide(self) -> bool:
        """Whether sums have 64 bits."""
        return product_type(self.dtypes[0]) == INT48

    @property
    def load(self) -> int:
        return 8 if round_up(self.stretch, 8) <= 1.1 * round_up(self.stretch, 4) else 4

    @property
    def shifts(self) -> dict[str, int]:
        """See shaders/include/bytes.glsl."""
        sides = zip(("SHIFTS_LHS", "SHIFTS_RHS"), self.dtypes, self.zero_points, strict=True)
        return {name: zero != 128 * (dtype == UINT8) for name, dtype, zero in sides}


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

    def __str__(self) -> str:
        traits = [f"{self.kernel} {self.rows}x{self.columns}x{self.step}"]
        traits += ["down"] * (self.constants.get("DOWN") is True)
        return " ".join(traits + ["double-buffered"] * (self.constants.get("BUFFERS") == 2))


# Fewer workgroups than this leave part of a device idle.
_BUSY_WORKGROUPS = {"cpu": 16, "gpu": 256}
# A slice of k must take enough trips to pay for storing its sums and adding them up.
_MIN_SLICE_TRIPS = {"cpu": 512, "gpu": 16}
# What FP16 and a signed byte can stand for with no loss.
_HALVES, _BYTES = {FP16, FP8E4M3, FP8E5M2}, {INT4, INT8, UINT8}

# Invocations across and down a workgroup, and the 4 x 4 blocks across and down that each of them sums.
_TILE_SHAPES = [(16, 16, 2, 2), (16, 8, 2, 2), (8, 16, 2, 2), (16, 8, 1, 2), (8, 8, 1, 1), (16, 4, 1, 1), (4, 16, 1, 1)]
# Likewise subgroups, and the matrices that each of them sums.
_MATRIX_SHAPES = [(4, 2, 2, 4), (2, 2, 2, 4), (2, 2, 2, 2), (2, 1, 2, 2), (2, 1, 1, 1)]


def steadied(product: Product, planner: Planner) -> Product:
    """The product to choose for. Where shapes vary, M takes few values, so that a new one rarely needs a pipeline."""
    if not planner.shapes_vary or product.m == 1:
        return product
    return product._replace(m=128 if planner.on_cpu else 8 if product.m <= 8 else 128 if product.m <= 1024 else 4096)


def choose_tiling(product: Product, planner: Planner, factors: Factors) -> Tiling:
    product = steadied(product, planner)
    candidates = list((_for_cpu if planner.on_cpu else _for_gpu)(product, planner, factors))
    site = f"product of {factors.dtypes[0]}, {product.batch} of {product.m}x{product.k}x{product.n}, {factors.stretch}"
    tiling = planner.choose(site, candidates)
    # With one width of panel, every M uses the same copy of the weights.
    return replace(tiling, panel=64 * (product.n >= 64)) if planner.shapes_vary and not planner.on_cpu else tiling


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


def _for_cpu(product: Product, planner: Planner, factors: Factors) -> Iterator[Tiling]:
    """The one that should be fastest comes first."""
    lanes, load = planner.limits.lanes, factors.load
    if not planner.offers("matmul_lanes.texels") or not (
        product.n > lanes or (product.n > 1 and product.m >= 2 * lanes)
    ):
        yield _thin(product, invocations=lanes, sharers=1)
        return

    def tiling(rows: int, vectors: int, down: bool, step: int) -> Tiling:
        constants = {"LANES": lanes, "ROWS": rows, "VECTORS": vectors, "STEP": step, "DOWN": down}
        height, width = (rows * lanes, 4 * vectors) if down else (rows, 4 * vectors * lanes)
        return Tiling("matmul_lanes", constants, height, width, step, panel=width, load=load)

    def across(quads: int, most_rows: int) -> Tiling:
        rows = _even_share(product.m, most_rows)
        vectors = _even_share(ceil_div(product.n, 4 * lanes), min(1 if planner.shapes_vary else 4, quads // rows))
        return tiling(rows, vectors, False, 2 * load if quads == 32 and load == 8 else load)

    def cost(tiling: Tiling) -> float:
        """Lanes down the rows fit any number of columns, but each sum costs about a quarter more."""
        return tiling.tiles(product) * tiling.rows * tiling.columns * (1.25 if tiling.constants["DOWN"] else 1)

    # A larger tile shares out the cost of loads, but its code is slower to compile and to fetch.
    quads = 32 if min(product.m, product.n, product.k) >= 256 and not factors.wide else 16
    vectors = _even_share(ceil_div(product.n, 4), 6)
    down = tiling(_even_share(ceil_div(product.m, lanes), min(6, 18 // vectors)), vectors, True, load)
    yield from sorted([across(quads, quads), down], key=cost)
    yield from (across(*shape) for shape in ((16, 16), (32, 32), (32, 16), (16, 8)))


def _for_gpu(product: Product, planner: Planner, factors: Factors) -> Iterator[Tiling]:
    """Likewise. An instruction that a device offers may still be slow there, so plain tiles are always among them."""
    limits, dtypes = planner.limits, set(factors.dtypes)
    if min(product.m, product.n) <= 8:
        invocations = min(128, limits.max_invocations, *limits.max_workgroup_size)
        # Enough of a workgroup stays side by side on one row of rhs for its loads to coalesce.
        most = min(invocations // min(8, _power_of_two(ceil_div(product.n, 4))), _power_of_two(ceil_div(product.k, 16)))
        yield _thin(product, invocations, sharers=1 if planner.strict or factors.wide else most)
        return
    families = []
    if dtypes <= _HALVES and limits.half_matrix and planner.offers("matmul_halves") and not planner.strict:
        families.append(_matrices("matmul_halves", limits.half_matrix, 2, limits, factors))
    if dtypes <= _BYTES and limits.byte_matrix and planner.offers("matmul_bytes"):
        families.append(_matrices("matmul_bytes", limits.byte_matrix, 4, limits, factors))
    if dtypes <= _BYTES and planner.offers("matmul_dots"):
        families.append(_tiles("matmul_dots", ceil_div(product.k, 4), limits, factors.shifts))

    def cost(option: tuple[Tiling, float]) -> tuple[float, int]:
        """It counts padding, idle workgroups, and traffic through shared memory."""
        tiling, loads = option
        busy = max(tiling.tiles(product), _BUSY_WORKGROUPS["gpu"] // 2)
        traffic = loads + 16 / tiling.rows + 16 / tiling.columns
        return busy * tiling.rows * tiling.columns * (1 + traffic), -tiling.constants["BUFFERS"]

    for family in (*families, _tiles("matmul_tiles", product.k, limits, {})):
        yield from (tiling for tiling, _ in sorted(family, key=cost)[:5])


def _thin(product: Product, invocations: int, sharers: int) -> Tiling:
    rows = _even_share(product.m, 8 if product.m <= 8 or product.n > 1 else 4)
    blocks = invocations // sharers
    constants = {"BLOCKS": blocks, "SHARERS": sharers, "ROWS": rows}
    panel = 4 * blocks if product.n >= 32 * blocks else 0
    return Tiling("matmul_thin", constants, rows, 4, 4 * sharers, panel, tiles_per_workgroup=blocks)


def _tiles(kernel: str, words: int, limits: DeviceLimits, shifts: dict[str, int]) -> Iterator[tuple[Tiling, float]]:
    """Each with the loads from shared memory that a sum costs. A row of lhs has `words`."""
    for across, down, column_quads, row_quads in _TILE_SHAPES:
        rows, columns = down * row_quads * 4, across * column_quads * 4
        room = limits.max_shared_bytes // ((rows + 2 + columns) * VECTOR_BYTES)  # in steps of four
        step = 16 if words > 8 and room >= 4 else 8
        constants = {"ACROSS": across, "DOWN": down, "COLUMN_QUADS": column_quads, "ROW_QUADS": row_quads, "STEP": step}
        for buffers in (1, 2):
            if across * down <= limits.max_invocations and buffers * step // 4 <= room:
                own, depth = {**constants, **shifts, "BUFFERS": buffers}, step * (4 if shifts else 1)
                yield Tiling(kernel, own, rows, columns, depth, panel=columns), 0.5 / row_quads + 0.5 / column_quads


def _matrices(
    kernel: str, matrix: MatrixShape, per_word: int, limits: DeviceLimits, factors: Factors
) -> Iterator[tuple[Tiling, float]]:
    step = max(32, 2 * matrix.k)
    for across, down, wide, tall in _MATRIX_SHAPES:
        invocations, rows, columns = (
            across * down * limits.full_subgroup,
            down * tall * matrix.m,
            across * wide * matrix.n,
        )
        constants = {"INVOCATIONS": invocations, "ACROSS": across, "DOWN": down, "STEP": step, "LOAD": factors.load}
        constants |= {"MATRICES_ACROSS": wide, "MATRICES_DOWN": tall, **matrix.constants}
        constants |= factors.shifts if per_word == 4 else {}
        tile_words = rows * (step // per_word + 4) + step * (columns // per_word + 4)
        for buffers in (1, 2):
            shared = 4 * (buffers * tile_words + across * down * matrix.m * matrix.n)
            if (
                invocations <= min(limits.max_invocations, limits.max_workgroup_size[0])
                and shared <= limits.max_shared_bytes
            ):
                tiling = Tiling(kernel, {**constants, "BUFFERS": buffers}, rows, columns, step, columns, factors.load)
                yield tiling, 1 / wide + 1 / tall


def _even_share(total: int, most: int) -> int:
    """The smallest part that covers `total` in as few parts as `most` would."""
    return ceil_div(total, ceil_div(total, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
