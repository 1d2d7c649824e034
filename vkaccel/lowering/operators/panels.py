"""Packs the right operand of a matmul into panels of columns, each of which gives a workgroup one aligned stream."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vkaccel.lowering.operators.copying import as_bits, dense, padded, reshaped, with_contiguous_rows
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.targets.matmul import Tiling
from vkaccel.lowering.views import View
from vkaccel.plan.sizes import ceil_div, hint, round_up, same, span
from vkaccel.plan.specs import Array, TensorSpec

# The host packs about this much of a weight at a time.
_PIECE_BYTES = 2**23


class Panels(NamedTuple):
    view: View  # [batch, panels, K, columns]
    k: int  # before it is rounded up to the depth
    depth: int = 1  # RHS_DEPTH


def panels(planner: Planner, rhs: View, tiling: Tiling, pays: bool, spare: int = 0, zero_point: int = 0) -> Panels:
    """`rhs` is [batch, K, N], and gets `spare` more rows of its zero-point. At run time, packing must pay."""
    batch, k, n, width = rhs.shape[0], rhs.shape[1] + spare, rhs.shape[2], tiling.panel
    fits = width > 0 and hint(batch * k * round_up(n, width)) * rhs.dtype.itemsize < planner.limits.max_allocation // 2
    if fits and planner.is_constant(rhs):
        depth = 4 // rhs.dtype.itemsize if tiling.constants.get("DOWN") is False else 1
        return Panels(_packed_on_host(planner, rhs, round_up(k, depth), width, depth, zero_point), k, depth)
    rhs = padded(planner, rhs, [(0, 0), (0, spare), (0, 0)], zero_point)
    if not fits or (not pays and same(rhs.strides[2], 1)):
        return Panels(with_contiguous_rows(planner, rhs).with_axis(1), k)
    # The columns past the last are never stored, so they may hold whatever lies there.
    filled = reshaped(planner, rhs.along(2, span(round_up(n, width))), (batch, k, ceil_div(n, width), width))
    return Panels(dense(planner, filled.transposed((0, 2, 1, 3))), k)


def _packed_on_host(planner: Planner, rhs: View, rows: int, width: int, depth: int, zero_point: int) -> View:
    """A vector holds four columns at `depth` values of k."""
    (batch, k, n), read = rhs.shape, planner.reader(as_bits(rhs))
    fill = np.array(zero_point, rhs.dtype).view(as_bits(rhs).dtype)
    columns_at_once = width * max(1, _PIECE_BYTES // (rows * width * rhs.dtype.itemsize))
    matrices_at_once = max(1, columns_at_once // round_up(n, width))

    def pieces() -> Iterator[Array]:
        weights = read()
        for first in range(0, batch, matrices_at_once):
            for left in range(0, n, columns_at_once):
                piece = weights[first : first + matrices_at_once, :, left : left + columns_at_once]
                if rows > k or piece.shape[2] % width:
                    piece = np.pad(piece, [(0, 0), (0, rows - k), (0, -piece.shape[2] % width)], constant_values=fill)
                yield piece.reshape(len(piece), rows // depth, depth, -1, width // 4, 4).transpose(0, 3, 1, 4, 2, 5)

    spec = TensorSpec(rhs.storage.spec.name, (batch, ceil_div(n, width), rows, width), rhs.dtype)
    return planner.derived(("panels", rhs, rows, width, depth, zero_point), spec, pieces)
