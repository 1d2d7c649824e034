"""The operators that only move elements. Most of them just make a view."""

from vkaccel.lowering.launch import Launch, Operand
from vkaccel.lowering.operators.copying import as_bits, axes_of, copied, copy, move, padded, reshaped
from vkaccel.lowering.planner import Node
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import Span, same, span


def identity(node: Node) -> View:
    return node.inputs[0]


def reshape(node: Node) -> View:
    return reshaped(node.planner, node.inputs[0], node.result.shape)


def reverse(node: Node) -> View:
    x, axis = node.inputs[0], node.attribute("axis")
    return x.along(axis, span(x.shape[axis]).reversed())


def slice_(node: Node) -> View:
    return node.inputs[0].part([Span(start, size) for start, size in zip(node.values(1), node.values(2), strict=True)])


def strided_slice(node: Node) -> View:
    return node.inputs[0].part(node.attribute("box"))


def bitcast(node: Node) -> View:
    return node.inputs[0]._replace(dtype=node.result.dtype)


def transpose(node: Node) -> View:
    return node.inputs[0].transposed(node.attribute("perms"))


def tile(node: Node) -> View:
    """Repeats are axes of stride zero. Two at a time keep a copy within the axes that a kernel can have."""
    x, repeated = node.inputs[0], [(axis, count) for axis, count in enumerate(node.values(1)) if not same(count, 1)]
    while repeated:
        group, repeated = dict(repeated[-2:]), repeated[:-2]
        shape = tuple(size * group.get(axis, 1) for axis, size in enumerate(x.shape))
        for axis in sorted(group, reverse=True):
            x = x.with_axis(axis, group[axis])
        x = reshaped(node.planner, x, shape)
    return x


def pad(node: Node) -> View:
    padding, fill = node.values(1), node.planner.values(node.inputs[2])[0]
    return padded(node.planner, node.inputs[0], list(zip(padding[::2], padding[1::2], strict=True)), fill)


def concat(node: Node) -> View:
    target, axis, start = node.target(), node.attribute("axis"), 0
    for x in node.inputs:
        copy(node.planner, x, target.along(axis, Span(start, x.shape[axis])))
        start += x.shape[axis]
    return target


def gather(node: Node) -> View:
    target = node.target()
    _move_rows(node, node.inputs[0], target, scatters=False)
    return target


def scatter(node: Node) -> View:
    target = node.inputs[0] if node.attribute("in_place") else copied(node.planner, node.inputs[0])
    _move_rows(node, target, node.inputs[2], scatters=True)
    return target


def _move_rows(node: Node, table: View, listed: View, scatters: bool) -> None:
    """Row [n, w] of `listed` comes from, or goes to, row [n, indices[n, w]] of `table`."""
    planner, channels, limit = node.planner, listed.shape[2], table.shape[1]
    table, listed, indices = as_bits(table), as_bits(listed), node.inputs[1].with_axis(2, channels)
    status = planner.window(planner.status, written=True)
    wrap = limit * (node.operator.kind in ("TAKE", "PUT"))
    where = "" if wrap else f"in {node.operator.inputs[1]!r} "  # the importer's names for indices mean nothing to users
    fault = planner.fault("index ", None, f" {where}is out of range; it must be from ", -wrap, " to ", limit - 1)

    def build(box: Box) -> Dispatch:
        matrices, rows, columns, covered = box
        reach, others = table.part((matrices, covered, columns)), listed.part(box[:3])
        indexed = Operand(reach.transposed((0, 2)).with_axis(1, rows.size), reach, [table.strides[1]])
        sources: list[View | Operand] = [others if scatters else indexed, indices.part(box[:3])]
        launch = Launch(planner, indexed if scatters else others, sources, rows="aligned")
        parameters = {
            "limit": limit,
            "wrap": wrap,
            "first_covered": covered.start,
            "covered": covered.size,
            "index_stride": table.strides[1],
            "fault": fault,
        }
        return move(launch, others, planner, {"SCATTERS" if scatters else "GATHERS": True}, parameters, status)

    planner.emit([*axes_of(listed.shape), Axis(limit)], build)
