"""Chooses the tile of attention.comp, and how many shards the keys are cut into."""

from typing import NamedTuple

from vkaccel.lowering.plan import ceil_div, round_up
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.views import View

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

    @property
    def height(self) -> int:
        return self.teams * self.rows

    @property
    def keys(self) -> int:
        return 4 * self.lanes

    @property
    def trips(self) -> int:
        return 1 + ceil_div(self.dim, self.step) + self.lanes

    @property
    def work(self) -> int:
        """Of a workgroup on one tile. An exponential counts as 16 multiply-adds."""
        return 2 * self.height * self.keys * (round_up(self.dim, self.step) + self.lanes * self.chunks * self.run + 16)


def choose_tile(planner: Planner, q: View, v: View) -> Tile:
    """`q` is grouped. The tile does not depend on the number of keys, and takes few forms as the queries grow."""
    limits, rows, dim, width = planner.limits, q.shape[2] * q.shape[3], q.shape[4], v.shape[-1]
    rows = max(rows, 128) if planner.shapes_vary and q.shape[2] > 1 else rows
    shuffles = planner.loads_texels("attention")
    lanes = limits.lanes if shuffles else min((32, 16, 8), key=lambda n: round_up(width, 4 * n) * (1 + width / n / 256))
    run = 8 if v.dtype.itemsize == 2 and width % (8 * lanes) == 0 else 4
    chunks = ceil_div(width, lanes * run)
    most_rows, most_sums = (16, 512) if shuffles else (8, 64)
    fitting = max(1, min(most_rows, most_sums // (chunks * run)))
    team_rows = min(1 << fitting.bit_length() - 1, 1 << (rows - 1).bit_length())
    # Each invocation shares a vec4 and a float for each row.
    invocations = min(128, (limits.max_shared_bytes - 16 * lanes) // (20 * team_rows))
    teams = (
        1
        if shuffles
        else min(1 << (invocations // lanes).bit_length() - 1, 1 << ((rows - 1) // team_rows).bit_length())
    )
    return Tile(lanes, teams, team_rows, run, chunks, 8 if dim > 4 else 4, dim)


def choose_shards(planner: Planner, tile: Tile, q: View, keys: int) -> int:
    """Enough to keep the device busy, and to keep one workgroup within the budgets."""
    limits = planner.limits
    workgroups = q.shape[0] * q.shape[1] * ceil_div(q.shape[2] * q.shape[3], tile.height)
    wanted = min(_BUSY_WORKGROUPS[limits.kernel_class] // workgroups, keys // _LEAST_DEPTH[limits.kernel_class])
    most_tiles = max(
        1, min((limits.max_loop_trips - tile.rows) // tile.trips, limits.max_submit_work // (4 * tile.work))
    )
    return max(wanted, ceil_div(keys, most_tiles * tile.keys))
