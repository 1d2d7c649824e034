"""Arrays in a device's memory."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkaccel.errors import InputError
from vkaccel.graph.arrays import conformed, converted
from vkaccel.native.memory import Buffer
from vkaccel.native.transfer import Transfers, current_view
from vkaccel.plan.specs import Array, Shape, TensorSpec
from vkaccel.runtime.resource import Resource

_DLPACK_CPU = 1


class Tensor(Resource[Buffer]):
    """Made by `Device.tensor` and `Device.empty`. Reading or writing one first waits for the jobs that use it."""

    def __init__(self, device: Any, spec: TensorSpec, memory: str, buffer: Buffer) -> None:
        """`device` is its Device, which is left untyped because that module makes Tensors."""
        super().__init__(buffer)
        self.device, self.shape, self.dtype, self.memory = device, spec.shape, spec.dtype, memory
        self._spec = spec

    def numpy(self) -> Array:
        """A copy that the caller owns."""
        buffer = self._open_state()
        transfers: Transfers = self.device._open_state().transfers
        return transfers.download(buffer, self._spec)

    def write(self, array: Any, at: Any = None) -> None:
        """Replaces all values, or does what NumPy's `tensor[at] = array` would."""
        buffer, transfers = self._open_state(), self.device._open_state().transfers
        if at is None:
            transfers.upload(buffer, conformed(array, self.shape, self.dtype, "the array"))
            return
        values = converted(array, self.dtype, "the array")
        try:
            if buffer.kind.visible:
                current_view(buffer, self._spec)[at] = values
                buffer.flush()
            else:
                transfers.scatter(buffer, *_selected_spans(self.shape, at, values))
        except (IndexError, ValueError, TypeError) as error:
            raise InputError(f"cannot write shape {list(values.shape)} at that index of {self}: {error}") from error

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Tensor becomes an array by copying; numpy.from_dlpack shares host-visible memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the memory, and keeps it alive even if the Tensor is closed."""
        buffer = self._open_state()
        if not buffer.kind.visible:
            raise BufferError(f"{self.memory} memory is not visible to the host here; use memory='host' or .numpy()")
        if self.dtype.isbuiltin != 1:
            raise BufferError(f"DLPack cannot carry {self.dtype}; use .numpy()")
        if not buffer.kind.coherent:  # the view would miss what the device writes, and the device what the host does
            raise BufferError(f"{self.memory} memory is not coherent here, so a view would go stale; use .numpy()")
        return current_view(buffer, self._spec).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype} {list(self.shape)} in {self.memory} memory>"


def _selected_spans(shape: Shape, index: Any, values: Array) -> tuple[Array, list[tuple[int, int]]]:
    """The values of `array[index] = values` in memory order, and the (offset, length) spans of bytes that they fill.

    Time and memory follow the size of the selection, not of the tensor.
    """
    parts = index if isinstance(index, tuple) else (index,)
    indexed = min(sum(_axes_taken(part, len(shape)) for part in parts), len(shape))
    leading, row_shape = shape[:indexed], shape[indexed:]
    rows = np.broadcast_to(0, leading)[index]
    for axis, positions in enumerate(np.indices(leading, sparse=True)):
        rows = rows * leading[axis] + np.broadcast_to(positions, leading)[index]
    selection = np.empty((*np.shape(rows), *row_shape), values.dtype)
    selection[...] = values

    # Where an index repeats, the last value wins, as in NumPy.
    rows, from_end = np.unique(np.ravel(rows)[::-1], return_index=True)
    row_size = math.prod(row_shape)
    ordered = selection.reshape(-1, row_size)[::-1][from_end] if selection.size else selection
    run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    offsets, lengths = (
        x * row_size * values.itemsize for x in (rows[run_starts], np.diff(run_starts, append=rows.size))
    )
    return ordered, list(zip(offsets.tolist(), lengths.tolist(), strict=True))


def _axes_taken(part: Any, rank: int) -> int:
    if part is Ellipsis:
        return rank
    if part is None:
        return 0
    return np.ndim(part) if np.asarray(part).dtype == bool else 1
