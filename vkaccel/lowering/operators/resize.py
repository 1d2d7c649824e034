"""RESIZE, with resize.comp."""

from typing import NamedTuple

from vkaccel.lowering.launch import Launch, Operand, divisor, longest_run
from vkaccel.lowering.operators.copying import as_bits, axes_of, with_contiguous_rows
from vkaccel.lowering.operators.sums import addition, sum_type
from vkaccel.lowering.planner import Node
from vkaccel.lowering.views import Box, View
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import Span, span
from vkaccel.spirv import codes


class _Sampling(NamedTuple):
    """Result o lies at (offset + o * step) / unit in the input."""

    unit: int
    step: int
    offset: int
    size: int

    def reach(self, outputs: Span) -> Span:
        first = (self.offset + outputs.start * self.step) // self.unit
        last = (self.offset + outputs.last * self.step) // self.unit + 1
        first, last = (min(max(position, 0), self.size - 1) for position in (first, last))
        return span(first, last + 1)

    def parameters(self, outputs: Span, pitch: int) -> tuple[object, ...]:
        origin = self.offset + outputs.start * self.step + self.unit
        return divisor(outputs.size), divisor(self.unit), origin, self.step, self.size - 1, pitch


def lower_resize(node: Node) -> View:
    planner, result = node.planner, node.target()
    image, target, scale, offsets = (
        with_contiguous_rows(planner, node.inputs[0]),
        result,
        node.values(1),
        node.values(2),
    )
    y, x = (_Sampling(scale[2 * i], scale[2 * i + 1], offsets[i], image.shape[1 + i]) for i in (0, 1))
    opcode = codes()[f"OP_{addition(sum_type(result.dtype))}"]
    if node.attribute("mode") == "NEAREST":
        image, target, opcode = as_bits(image), as_bits(result), 0
    run = longest_run([image, target], target.shape[3])

    def build(box: Box) -> Dispatch:
        batch, down, across, channels = box
        corner = image.part((batch, span(1), span(1), channels)).transposed(())
        source = Operand(
            corner, image.part((batch, y.reach(down), x.reach(across), channels)), [run, *image.strides[:3]]
        )
        launch = Launch(planner, target.part(box), [source], run=run)
        parameters = {"runs": divisor(launch.runs), "batch_stride": image.strides[0]}
        samplings = {"y": y.parameters(down, image.strides[1]), "x": x.parameters(across, image.strides[2])}
        return launch.items(
            "resize", launch.rows * launch.runs, {"OPCODE": opcode}, parameters | samplings, work=4 * launch.traffic
        )

    planner.emit(axes_of(target.shape), build)
    return result
