"""Lays MATMUL operands out as [batch, panels, rows, panel], filled up with zeros.

A workgroup then reads one contiguous, aligned stream. Constants are packed on the host at load, others by pack.comp.
"""

from typing import NamedTuple

import numpy as np

from vkaccel.graph.dtypes import FP32, Array, Shape
from vkaccel.lowering.plan import Dispatch, Storage, ceil_div
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.split import Axis, Box

_WIDTH = 128


class Packing(NamedTuple):
    rows: int
    panel: int

    def shape(self, operand: Shape) -> Shape:
        return operand[0], ceil_div(operand[2], self.panel), self.rows, self.panel


def packed(planner: Planner, name: str, packing: Packing) -> Storage:
    if name in planner.graph.constants:
        return planner.constant((name, packing), name, lambda: _on_host(planner.graph.constants[name], packing))
    return _on_device(planner, planner.storage(name), packing)


def _on_host(values: Array, packing: Packing) -> Array:
    batch, rows, columns = values.shape
    if packing.rows > rows or columns % packing.panel:
        values = np.pad(values, ((0, 0), (0, packing.rows - rows), (0, -columns % packing.panel)))
    return values.reshape(batch, packing.rows, -1, packing.panel).transpose(0, 2, 1, 3)


def _on_device(planner: Planner, source: Storage, packing: Packing) -> Storage:
    batch, rows, columns = source.spec.shape
    target = planner.scratch(source.spec.name, packing.shape(source.spec.shape), FP32)
    panels, panel = target.spec.shape[1], packing.panel

    def indices(matrix: int, row: int, quad: int) -> tuple[int, int]:
        in_source = (matrix * rows + min(row, rows - 1)) * columns + min(quad, (columns - 1) // 4) * 4
        return in_source, ((matrix * panels + quad * 4 // panel) * packing.rows + row) * panel + quad * 4 % panel

    def build(box: Box) -> Dispatch:
        matrices, down, across = box
        firsts, lasts = indices(*(span[0] for span in box)), indices(*(span[-1] for span in box))
        windows = (
            planner.window(source, firsts[0], min(lasts[0] + 4, source.spec.size)),
            planner.window(target, firsts[1], lasts[1] + 4, written=True),
        )
        kernel = planner.kernel(
            "pack", ROWS=rows, COLUMNS=columns, PACKED_ROWS=packing.rows, PANEL=panel, QUADS=len(across), WIDTH=_WIDTH
        )
        push = (matrices.start, down.start, across.start, down.stop, *(window.first_element for window in windows))
        workgroups = ceil_div(len(down) * len(across), _WIDTH)
        work = len(matrices) * workgroups * _WIDTH * 32 * WORK_PER_BYTE
        return Dispatch(kernel, windows, push, (workgroups, len(matrices), 1), 0, work)

    planner.emit([Axis(batch), Axis(packing.rows), Axis(panels * panel // 4)], build)
    return target
