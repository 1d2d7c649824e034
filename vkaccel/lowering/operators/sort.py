"""TOPK, with sort.comp."""

from vkaccel.graph.dtypes import INT32
from vkaccel.lowering.launch import Launch, Operand, divisor
from vkaccel.lowering.operators.copying import with_contiguous_rows
from vkaccel.lowering.planner import Node
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import ceil_div, is_static, minimum, span, upper_bound


def lower_top_k(node: Node) -> View:
    planner, kept = node.planner, node.attribute("k")
    values = with_contiguous_rows(planner, node.inputs[0])
    rows, elements = values.shape

    def merged(positions: View, covered: int) -> View:
        lists, entries, merged_entries = ceil_div(elements, covered), minimum(covered, kept), minimum(2 * covered, kept)
        target = planner.scratch(node.result.name, (rows, ceil_div(lists, 2) * merged_entries), INT32)

        def build(box: Box) -> Dispatch:
            parts = (view.along(0, box[0]) for view in (target, values, positions))
            to, *sources = (Operand(part.transposed([0]).with_axis(1), part) for part in parts)
            parameters = {
                "entries": divisor(entries),
                "lists": divisor(lists),
                "span": covered,
                "elements": elements,
                "kept": kept,
                "merged_entries": merged_entries,
                "ascending": not node.attribute("largest"),
            }
            count, steps = box[0].size * lists * entries, (entries if is_static(entries) else covered).bit_length()
            launch = Launch(planner, to, sources, run=1)
            return launch.items("sort", count, {}, parameters, trips_each=steps, work=256 * count * steps)

        planner.emit([Axis(rows)], build)
        return target

    positions = values  # the first pass does not read them
    for power in range(max(1, (upper_bound(elements) - 1).bit_length())):
        positions = merged(positions, 1 << power)
    return positions.along(1, span(kept))
