"""Chooses the matrix-multiply kernel and its tile for a shape and a device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkaccel.graph.dtypes import FLOATS, FP8E4M3, FP8E5M2, FP16, FP32, INT4, INT8, INT16, INT32, INT48, UINT8
from vkaccel.lowering.planner import Planner
from vkaccel.plan.limits import DeviceLimits, MatrixShape
from vkaccel.plan.plan import VECTOR_BYTES
from vkaccel.plan.sizes import (
    ceil_div,
    is_static,
    maximum,
    minimum,
    power_of_two_over,
    prefer_at_most,
    round_up,
    usually_at_most,
)
from vkaccel.plan.specs import DType


class MatmulShape(NamedTuple):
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
        return accumulator_type(self.dtypes[0]) == INT48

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

    def tiles(self, shape: MatmulShape) -> int:
        return shape.batch * ceil_div(shape.m, self.rows) * ceil_div(shape.n, self.columns)

    def workgroups(self, shape: MatmulShape) -> tuple[int, int, int]:
        if self.tiles_per_workgroup:
            return ceil_div(self.tiles(shape), self.tiles_per_workgroup), 1, 1
        return ceil_div(shape.n, self.columns), ceil_div(shape.m, self.rows), shape.batch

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
# Subgroups across and down a workgroup, and the matrices that each of them sums.
_MATRIX_SHAPES = [(4, 2, 2, 4), (2, 2, 2, 4), (2, 2, 2, 2), (2, 1, 2, 2), (2, 1, 1, 1)]


def bucketed(shape: MatmulShape, planner: Planner) -> MatmulShape:
    """The shape to choose for. Where shapes vary, its sizes take few values, so that plans share pipelines."""
    if not planner.shapes_vary:
        return shape

    def bucket(size: int) -> int:
        return 8 if usually_at_most(size, 8) else 128 if usually_at_most(size, 1024) else 4096

    rows = 1 if usually_at_most(shape.m, 1) else 128 if planner.on_cpu else bucket(shape.m)
    n, k = (size if is_static(size) else bucket(size) for size in (shape.n, shape.k))
    return MatmulShape(shape.batch if is_static(shape.batch) else 8, rows, n, k)


def choose_tiling(shape: MatmulShape, planner: Planner, factors: Factors) -> Tiling:
    shape = bucketed(shape, planner)
    factors = factors if is_static(factors.stretch) else factors._replace(stretch=shape.k)
    candidates = list((_for_cpu if planner.on_cpu else _for_gpu)(shape, planner, factors))
    site = f"matmul of {factors.dtypes[0]}, {shape.batch} of {shape.m}x{shape.k}x{shape.n}, {factors.stretch}"
    tiling = planner.choose(site, candidates)
    # With one width of panel, every M uses the same copy of the weights.
    return replace(tiling, panel=64 * (shape.n >= 64)) if planner.shapes_vary and not planner.on_cpu else tiling


def choose_slice(shape: MatmulShape, tiling: Tiling, limits: DeviceLimits, strict: bool) -> int:
    """How much of k one workgroup sums. Less than all of it keeps the device busy on a matmul with few results."""
    busy_tiles = _BUSY_WORKGROUPS[limits.kernel_class] * (tiling.tiles_per_workgroup or 1)
    deep_enough = shape.k // (tiling.step * _MIN_SLICE_TRIPS[limits.kernel_class])
    affordable = limits.max_allocation // (8 * shape.batch * shape.m * shape.n)
    slices = minimum(busy_tiles // tiling.tiles(shape), deep_enough, affordable)
    if strict or usually_at_most(slices, 1):
        return shape.k
    prefer_at_most(tiling.tiles(shape), 4 * busy_tiles)
    return round_up(ceil_div(shape.k, maximum(slices, 1)), tiling.step)


def choose_burst(shape: MatmulShape, tiling: Tiling, steps: int) -> int:
    """The rows that matmul_lanes finishes in one trip. All at once runs a little faster, but compiles more slowly."""
    rows, vectors = tiling.constants["ROWS"], tiling.constants["VECTORS"]
    if steps <= (4 if math.prod(shape) >= 5 * 10**7 else 1):
        return rows
    return max(size for size in range(1, rows + 1) if rows % size == 0 and (size == 1 or size * vectors <= 4))


def _for_cpu(shape: MatmulShape, planner: Planner, factors: Factors) -> Iterator[Tiling]:
    """The one that should be fastest comes first."""
    lanes, load = planner.limits.lanes, factors.load
    if not planner.offers("matmul_lanes.texels") or not (shape.n > lanes or (shape.n > 1 and shape.m >= 2 * lanes)):
        yield _thin(shape, invocations=lanes, split_k=1)
        return

    def tiling(rows: int, vectors: int, down: bool, step: int) -> Tiling:
        constants = {"LANES": lanes, "ROWS": rows, "VECTORS": vectors, "STEP": step, "DOWN": down}
        height, width = (rows * lanes, 4 * vectors) if down else (rows, 4 * vectors * lanes)
        return Tiling("matmul_lanes", constants, height, width, step, panel=width, load=load)

    def across(quads: int, most_rows: int) -> Tiling:
        rows = _even_share(shape.m, most_rows)
        vectors = _even_share(ceil_div(shape.n, 4 * lanes), min(1 if planner.shapes_vary else 4, quads // rows))
        return tiling(rows, vectors, False, 2 * load if quads == 32 and load == 8 else load)

    def cost(tiling: Tiling) -> float:
        """Lanes down the rows fit any number of columns, but each sum costs about a quarter more."""
        return tiling.tiles(shape) * tiling.rows * tiling.columns * (1.25 if tiling.constants["DOWN"] else 1)

    # A larger tile shares out the cost of loads, but its code is slower to compile and to fetch.
    quads = 32 if min(shape.m, shape.n, shape.k) >= 256 and not factors.wide else 16
    vectors = _even_share(ceil_div(shape.n, 4), 6)
    down = tiling(_even_share(ceil_div(shape.m, lanes), min(6, 18 // vectors)), vectors, True, load)
    yield from sorted([across(quads, quads), down], key=cost)
    yield from (across(*each) for each in ((16, 16), (32, 32), (32, 16), (16, 8)))


def _for_gpu(shape: MatmulShape, planner: Planner, factors: Factors) -> Iterator[Tiling]:
    """The best guess comes first. A matrix instruction may be slow on a device, so plain tiles are always listed."""
    limits, dtypes = planner.limits, set(factors.dtypes)
    if min(shape.m, shape.n) <= 8:
        invocations = min(128, limits.max_invocations, *limits.max_workgroup_size)
        # Enough of a workgroup stays side by side on one row of rhs for its loads to coalesce.
        most = min(
            invocations // min(8, power_of_two_over(ceil_div(shape.n, 4))), power_of_two_over(ceil_div(shape.k, 16))
        )
        yield _thin(shape, invocations, split_k=1 if planner.strict or factors.wide else most)
        return
    families = []
    if dtypes <= _HALVES and limits.half_matrix and planner.offers("matmul_halves") and not planner.strict:
        families.append(_matrices("matmul_halves", limits.half_matrix, 2, limits, factors))
    if dtypes <= _BYTES and limits.byte_matrix and planner.offers("matmul_bytes"):
        families.append(_matrices("matmul_bytes", limits.byte_matrix, 4, limits, factors))
    if dtypes <= _BYTES and planner.offers("matmul_dots"):
        families.append(_tiles("matmul_dots", ceil_div(shape.k, 4), limits, factors.shifts))

    def cost(option: tuple[Tiling, float]) -> tuple[float, int]:
        """It counts padding, idle workgroups, and traffic through shared memory."""
        tiling, loads = option
        busy = max(tiling.tiles(shape), _BUSY_WORKGROUPS["gpu"] // 2)
        traffic = loads + 16 / tiling.rows + 16 / tiling.columns
        return busy * tiling.rows * tiling.columns * (1 + traffic), -tiling.constants["BUFFERS"]

    for family in (*families, _tiles("matmul_tiles", shape.k, limits, {})):
        yield from (tiling for tiling, _ in sorted(family, key=cost)[:5])


def _thin(shape: MatmulShape, invocations: int, split_k: int) -> Tiling:
    rows = _even_share(shape.m, 8 if shape.m <= 8 or shape.n > 1 else 4)
    blocks = invocations // split_k
    constants = {"BLOCKS": blocks, "SPLIT_K": split_k, "ROWS": rows}
    panel = 4 * blocks if shape.n >= 32 * blocks else 0
    return Tiling("matmul_thin", constants, rows, 4, 4 * split_k, panel, tiles_per_workgroup=blocks)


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


def accumulator_type(factor: DType) -> DType:
    return FP32 if factor in FLOATS else INT48 if factor == INT16 else INT32
