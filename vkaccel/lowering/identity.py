"""IDENTITY."""

from vkaccel.graph.ir import Operator
from vkaccel.lowering.plan import VECTOR_BYTES, Dispatch, Storage, ceil_div
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis, Box


def lower_identity(planner: Planner, operator: Operator) -> None:
    copy(planner, planner.storage(operator.inputs[0]), planner.storage(operator.outputs[0]))


def copy(planner: Planner, source: Storage, target: Storage) -> None:
    count = ceil_div(source.spec.nbytes, VECTOR_BYTES)
    width = min(256, planner.limits.max_invocations, planner.limits.max_workgroup_size[0], count)
    vectors = min(4, ceil_div(count, width))
    kernel = planner.kernel("identity", COUNT=ceil_div(source.spec.nbytes, 4), WIDTH=width, VECTORS=vectors)
    per_vector = VECTOR_BYTES // source.spec.dtype.itemsize

    def build(box: Box) -> Dispatch:
        (span,) = box
        first, end = span.start * per_vector, span.stop * per_vector
        windows = planner.window(source, first, end), planner.window(target, first, end, written=True)
        push = (span.start, span.stop, *(window.offset // VECTOR_BYTES for window in windows))
        workgroups = ceil_div(len(span), width * vectors)
        return Dispatch(kernel, windows, push, (workgroups, 1, 1), 0, 2 * len(span) * VECTOR_BYTES * WORK_PER_BYTE)

    planner.emit([Axis(count, (width * vectors,))], build)
