"""Where a plan's intermediate tensors lie, and the barriers and submits that follow from that."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from vkaccel.lowering.memory.arena import Arena, pack_arena
from vkaccel.lowering.memory.schedule import Submit, schedule
from vkaccel.plan.plan import Plan
from vkaccel.plan.sizes import hint


class Layout(NamedTuple):
    arena: Arena
    stages: tuple[tuple[Submit, ...], ...]


def lay_out(plan: Plan, bound: Callable[[int], int] = hint) -> Layout:
    """It serves every run in which no tensor's bytes are past their `bound`."""
    starts = [0, *accumulate(len(stage.dispatches) for stage in plan.stages)]
    loops = [range(starts[stage.then], starts[n + 1]) for n, stage in enumerate(plan.stages) if stage.then <= n]
    elsewhere = {*plan.inputs.values(), *plan.outputs.values(), *plan.constants, *plan.variables, *plan.tables}
    used = dict.fromkeys(window.storage for dispatch in plan.dispatches for window in dispatch.windows.values())
    sizes = {x: bound(x.nbytes) for x in used if x not in elsewhere and x is not plan.status}
    arena = pack_arena(plan.dispatches, loops, sizes, plan.limits)
    return Layout(arena, tuple(schedule(stage.dispatches, arena, bound, plan.limits) for stage in plan.stages))
