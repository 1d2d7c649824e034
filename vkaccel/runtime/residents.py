"""What a Program puts on the device once: pipelines, weights, variables and the parameters of its dispatches."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import Array
from vkaccel.lowering.plan import Dispatch, Plan, round_up
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Binding
from vkaccel.native.memory import ALIGNMENT, Buffer
from vkaccel.native.pipelines import Progress
from vkaccel.native.stopwatch import Stopwatch


class Residents:
    """Jobs in flight hold this, so it must not hold the Backend, whose end is what waits for them."""

    def __init__(self, backend: Backend, plan: Plan, progress: Progress | None, stopwatch: Stopwatch | None) -> None:
        backend.context.ensure_usable()
        self.stopwatch = stopwatch
        self.pipelines = backend.pipelines.get((dispatch.kernel for dispatch in plan.dispatches), progress)
        self.buffers = {storage: _uploaded(backend, storage.nbytes, x) for storage, x in plan.variables.items()}
        for storage, make in plan.constants.items():
            buffer = backend.constants.get(storage) or _uploaded(backend, storage.nbytes, make())
            self.buffers[storage] = backend.constants[storage] = buffer

        words: list[int] = []
        spans: dict[Dispatch, tuple[int, int]] = {}
        for dispatch in plan.dispatches:
            block = _packed(dispatch.kernel.module.parameters, dispatch.parameters)
            block += [0] * (round_up(len(block) + 1, ALIGNMENT // 4) - len(block))
            spans[dispatch] = 4 * len(words), 4 * len(block)
            words += block
        self._parameters = _uploaded(backend, 4 * len(words), np.array(words, np.int64).astype(np.uint32))
        self._spans = spans

    def parameters(self, dispatch: Dispatch) -> Binding:
        return Binding("parameters", self._parameters, *self._spans[dispatch])

    def spare(self, kind: str) -> Binding:
        """For a binding that a kernel declares and does not use."""
        return Binding(kind, self._parameters, 0, 16)


def _uploaded(backend: Backend, nbytes: int, values: Array) -> Buffer:
    buffer = backend.allocator.allocate(nbytes, "device")
    backend.transfers.upload(buffer, values)
    return buffer


def _packed(layout: Mapping[str, int], parameters: Mapping[str, Any]) -> list[int]:
    """Whatever is not given is zero."""
    assert parameters.keys() <= layout.keys(), f"the kernel has parameters {list(layout)}"
    words: list[int] = []
    for name, length in layout.items():
        given = list(_flattened(parameters.get(name, ())))
        assert len(given) <= length, f"{name} has {length} words"
        words += given + [0] * (length - len(given))
    return words


def _flattened(value: Any) -> Iterator[int]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item) if isinstance(item, list | tuple) else (item,)
    else:
        yield value
