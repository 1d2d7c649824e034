"""Chooses the tile of attention.comp, and how many shards the keys are cut into."""

from collections.abc import Iterator
from typing import NamedTuple

from vkaccel.graph.dtypes import FP16
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.views import View
from vkaccel.plan.limits import DeviceLimits, MatrixShape
from vkaccel.plan.sizes import (
    ceil_div,
    hint,
    is_static,
    maximum,
    minimum,
    power_of_two_over,
    power_of_two_within,
    round_up,
    same,
    usually_at_most,
)

# Fewer workgroups than this leave part of a device idle.
_BUSY_WORKGROUPS = {"cpu": 16, "gpu": 1024}
# A shard must have enough keys to pay for storing its result and merging it.
_LEAST_DEPTH = {"cpu": 512, "gpu": 128}


class Tile(NamedTuple):
    lanes: int
    teams: int
    rows: int  # of a team
    run: int
    chunks: int
    step: int
    dim: int
    matrix: MatrixShape | None = None

    @property
    def height(self) -> int:
        return self.teams * self.rows

    @property
    def keys(self) -> int:
        return 4 * self.lanes

    @property
    def trips(self) -> int:
        return 1 + ceil_div(self.dim, self.step) + self.lanes * (self.chunks if self.matrix else 1)

    @property
    def work(self) -> int:
        """The work of a workgroup on one tile. An exponential counts as 16 multiply-adds."""
        return 2 * self.height * self.keys * (round_up(self.dim, self.step) + self.lanes * self.chunks * self.run + 16)

    def __str__(self) -> str:
        return f"{'matrices' if self.matrix else 'lanes'} {self.teams} of {self.rows}x{self.keys}"


def choose_tile(planner: Planner, q: View, k: View, v: View) -> Tile:
    """`q` is grouped. The tile does not depend on the number of keys, and takes few forms as the queries grow."""
    dim, width = int(q.shape[4]), int(v.shape[-1])
    tokens_vary = planner.shapes_vary and not same(q.shape[2], 1)
    rows = 128 if tokens_vary else power_of_two_over(int(q.shape[2] * q.shape[3]))
    on_matrices = {q.dtype, k.dtype, v.dtype} == {FP16} and not planner.on_cpu and planner.offers("attention_matrices")
    candidates = [
        *(_with_matrices(planner.limits, rows, dim, width) if on_matrices else ()),
        *_with_lanes(planner, rows, dim, v),
    ]
    return planner.choose(f"attention of {v.dtype}, {min(rows, 128)} rows of {dim} and {width}", candidates)


def _with_lanes(planner: Planner, rows: int, dim: int, v: View) -> Iterator[Tile]:
    limits, width, shuffles = planner.limits, int(v.shape[-1]), planner.loads_texels("attention")
    lanes = limits.lanes if shuffles else min((32, 16, 8), key=lambda n: round_up(width, 4 * n) * (1 + width / n / 256))
    run = 8 if v.dtype.itemsize == 2 and width % (8 * lanes) == 0 else 4
    chunks = ceil_div(width, lanes * run)
    for most_rows, most_sums in ((16, 512), (32, 512), (8, 256)) if shuffles else ((8, 64), (4, 32), (8, 128)):
        team_rows = min(rows, most_rows, power_of_two_within(most_sums // (chunks * run)))
        # Each invocation shares a vec4 and a float for each row.
        invocations = min(128, (limits.max_shared_bytes - 16 * lanes) // (20 * team_rows))
        teams = 1 if shuffles else min(power_of_two_within(invocations // lanes), rows // team_rows)
        yield Tile(lanes, teams, team_rows, run, chunks, 8 if dim > 4 else 4, dim)


def _with_matrices(limits: DeviceLimits, rows: int, dim: int, width: int) -> Iterator[Tile]:
    matrix, lanes = limits.half_matrix, limits.full_subgroup
    chunks = ceil_div(width, 4 * lanes)
    # With few rows a matrix is mostly empty, and with many columns the sums leave the registers.
    if matrix is None or rows < matrix.m // 2 or (chunks > 2 and lanes >= 32) or chunks > 16:
        return
    for teams in (4, 2, 1):
        team_words = matrix.m * (matrix.k // 2 + 4 + 4 * lanes + 4)
        shared = 4 * (4 * lanes * (max(matrix.k, matrix.n) // 2 + 4 + 1) + teams * team_words)
        if (
            teams <= ceil_div(rows, matrix.m)
            and shared <= limits.max_shared_bytes
            and teams * lanes <= limits.max_invocations
        ):
            yield Tile(lanes, teams, matrix.m, 4, chunks, matrix.k, dim, matrix)


def choose_shards(planner: Planner, tile: Tile, q: View, keys: int) -> int:
    """Enough to keep the device busy, and to keep one workgroup within the budgets."""
    limits = planner.limits
    workgroups = q.shape[0] * q.shape[1] * ceil_div(q.shape[2] * q.shape[3], tile.height)
    busy = _BUSY_WORKGROUPS[limits.kernel_class]
    wanted = minimum(busy // workgroups, keys // _LEAST_DEPTH[limits.kernel_class])
    most_tiles = max(
        1, min((limits.max_loop_trips - tile.rows) // tile.trips, limits.max_submit_work // (4 * tile.work))
    )
    needed = ceil_div(keys, most_tiles * tile.keys)
    # A cache that grows under a few queries will want shards before long, so it has them from the start.
    grows = is_static(q.shape[2]) and not is_static(keys) and 2 * hint(workgroups) <= busy
    return 1 if not grows and usually_at_most(wanted, 1) and needed <= 1 else maximum(wanted, needed)
