"""Cuts work that is over one of the device's budgets into dispatches that are not."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vkaccel.errors import UnsupportedError
from vkaccel.lowering.views import Box
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import Span, ceil_div, hint, span

# Work that would take the device hours is refused, since even planning it would take long.
_MOST_SUBMITS = 20_000


class Axis(NamedTuple):
    size: int
    # Where the axis may be cut: at multiples of the first of these that divides the range. Later ones waste lanes.
    grains: tuple[int, ...] = (1,)


def budgets(dispatch: Dispatch, limits: DeviceLimits) -> Iterator[tuple[str, int, int]]:
    """What the dispatch uses of each budget: (name, used, allowed)."""
    for binding, window in dispatch.windows.items():
        yield "buffer range", window.nbytes, limits.binding_range(dispatch.kernel.module.bindings[binding] == "texels")
    for count, allowed in zip(dispatch.workgroups, limits.max_workgroups, strict=True):
        yield "workgroup count", count, allowed
    yield "loop length", dispatch.loop_trips, limits.max_loop_trips
    yield "work per submit", dispatch.work, limits.max_submit_work


def split(axes: Sequence[Axis], build: Callable[[Box], Dispatch], limits: DeviceLimits) -> Iterator[Dispatch]:
    """Halves the box until each part fits. Parts come in ascending order along every axis."""

    def excess(dispatch: Dispatch) -> float:
        shares = (hint(used) / allowed for _, used, allowed in budgets(dispatch, limits))
        return sum(math.log2(share) for share in shares if share > 1)

    boxes = [tuple(span(axis.size) for axis in axes)]
    while boxes:
        box = boxes.pop()
        dispatch = build(box)
        if all(hint(used) <= allowed and used <= allowed for _, used, allowed in budgets(dispatch, limits)):
            yield dispatch  # the second comparison has guarded it
            continue
        over = excess(dispatch)
        if hint(dispatch.work) > _MOST_SUBMITS * limits.max_submit_work:
            raise UnsupportedError(f"it needs {dispatch.work:.1e} operations, over {_MOST_SUBMITS:,} submits' worth")
        cuts = [((over - excess(build(low))) * appeal, low, high) for appeal, low, high in _cuts(axes, box)]
        if not cuts:
            name = next(name for name, used, allowed in budgets(dispatch, limits) if hint(used) > allowed)
            raise UnsupportedError(f"even its smallest part is over this device's limit on {name}; use another device")
        # Among cuts that help about as much, the outermost axis keeps memory contiguous and sums whole.
        good_enough = 0.8 * max(gain for gain, _, _ in cuts)
        low, high = next(((low, high) for gain, low, high in cuts if gain >= good_enough), cuts[0][1:])
        boxes += [high, low]


def _cuts(axes: Sequence[Axis], box: Box) -> Iterator[tuple[float, Box, Box]]:
    for index, (axis, whole) in enumerate(zip(axes, box, strict=True)):
        grain = next((grain for grain in axis.grains if grain < whole.size), None)
        if grain is not None:
            middle = ceil_div(ceil_div(whole.size, grain), 2) * grain
            halves = Span(whole.start, middle), Span(whole.start + middle, whole.size - middle)
            low, high = ((*box[:index], half, *box[index + 1 :]) for half in halves)
            yield 1.0 if grain == axis.grains[0] else 0.25, low, high
