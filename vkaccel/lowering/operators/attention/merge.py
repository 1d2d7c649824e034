"""MERGE_ATTENTION, and the merging of shards within one ATTENTION, with merge.comp."""

import math

from vkaccel.graph.dtypes import FP32
from vkaccel.lowering.formula import number
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.operators.attention.coarse import check_shards
from vkaccel.lowering.operators.copying import axes_of, copied, with_contiguous_rows
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import span


def lower_merge(node: Node) -> list[View]:
    planner, (outs, lses) = node.planner, node.inputs
    out, lse = (planner.scratch(*spec) for spec in node.results)
    parts, statistics = (
        copied(planner, view) if 2 * len(view.bounds) * view.dtype.itemsize > planner.limits.least_range else view
        for view in (outs.transposed((1, 2, 3, 0, 4)), lses.transposed((1, 2, 3, 0)).with_axis(4))
    )
    check_shards(planner, statistics.transposed(range(4)))
    wanted_lse = lse if node.results[1].name in planner.needed else None
    merge(planner, with_contiguous_rows(planner, parts), statistics, out, wanted_lse, 0.0)
    return [out, lse]


def merge(planner: Planner, parts: View, statistics: View, out: View, lse: View | None, empty: float) -> None:
    """`parts` is [..., shards, dim]. `statistics` ends in each shard's log-sum-exp, or its largest score and total."""
    rank, shards = len(out.shape) - 1, parts.shape[-2]

    def emit(target: View, gives_lse: bool, empty: float) -> None:
        def build(box: Box) -> Dispatch:
            *rows, columns = box
            values = parts.part((*rows, span(shards), columns))
            noted = statistics.part((*rows, span(shards), span(statistics.shape[-1])))
            sources = [
                Operand(values.transposed([*range(rank), -1]), values, [values.strides[rank]]),
                Operand(noted.transposed(range(rank)).with_axis(rank, columns.size), noted),
            ]
            launch = Launch(planner, target.part(box), sources, run=4)
            constants = {"HAS_TOTALS": statistics.shape[-1] == 2, "GIVES_LSE": gives_lse}
            parameters = {
                "runs": divisor(launch.runs),
                "shards": shards,
                "shard_strides": (parts.strides[rank], statistics.strides[rank]),
                "empty": number(empty, FP32).bits,
            }
            count, work = launch.rows * launch.runs, shards * launch.traffic
            return launch.items("merge", count, constants, parameters, trips_each=shards, work=work)

        planner.emit(axes_of(target.shape), build)

    emit(out, False, empty)
    if lse is not None:
        emit(lse.with_axis(rank), True, -math.inf)
