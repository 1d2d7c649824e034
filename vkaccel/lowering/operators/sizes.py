"""Between sizes and tensors: RANGE and SIZES put sizes on the device, and READ brings values back to become sizes."""

from vkaccel.lowering.formula import OWN, Number, compiled, step
from vkaccel.lowering.launch import Launch, divisor
from vkaccel.lowering.operators.copying import axes_of, copy
from vkaccel.lowering.planner import Node
from vkaccel.lowering.views import Box, View, dense_strides
from vkaccel.plan.plan import Dispatch, Read


def lower_range(node: Node) -> View:
    target = node.target()

    def build(box: Box) -> Dispatch:
        # In map.comp, the kernel's own value is the position in the row.
        program = compiled(step("INT_ADD", OWN, Number(box[0].start)), target.dtype)
        launch = Launch(node.planner, target.part(box), (), program, rows="free")
        return launch.items("map", launch.runs, {}, {"runs": divisor(launch.runs)})

    node.planner.emit(axes_of(target.shape), build)
    return target


def lower_sizes(node: Node) -> View:
    """The elements lie among the plan's parameters, so no dispatch writes them."""
    table = node.target()
    node.planner.tables[table.storage] = node.attribute("elements")
    return table


def lower_read(node: Node) -> list[View]:
    planner, (x,) = node.planner, node.inputs
    offset = planner.read_offset // x.dtype.itemsize
    room = View(planner.status.storage, x.dtype, x.shape, dense_strides(x.shape), offset)
    copy(planner, x, room)
    spec = x.storage.spec._replace(shape=x.shape, dtype=x.dtype)
    planner.next_stage().read = Read(node.attribute("key"), spec, planner.read_offset)
    return []
