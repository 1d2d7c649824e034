"""The words in which kernels report to the host: a condition, faults, and the values that sizes depend on."""

from collections.abc import Callable, Sequence

import numpy as np

from vkaccel.native.memory import Allocator
from vkaccel.native.transfer import typed_view
from vkaccel.plan.evaluation import elements_of
from vkaccel.plan.plan import Fault, Read, Storage


class Status:
    def __init__(self, allocator: Allocator, storage: Storage, faults: Sequence[Fault]) -> None:
        self.buffer, self._faults = allocator.allocate(storage.nbytes, "host"), faults
        self._words = typed_view(self.buffer, storage.spec)

    def clear(self) -> None:
        self._words.fill(0)
        self.buffer.flush()

    def condition(self) -> bool:
        self.buffer.invalidate()
        return bool(self._words[0])

    def elements(self, read: Read) -> list[int]:
        self.buffer.invalidate()
        return elements_of(np.frombuffer(self._words.data, read.spec.dtype, read.spec.size, read.offset))

    def fault(self, value_of: Callable[[int], int]) -> str | None:
        """The earliest, since it may have caused the others. `value_of` gives a size's value in this run."""
        self.buffer.invalidate()
        words = self._words.tolist()
        for number, parts in enumerate(self._faults):
            happened, low, high = words[1 + 3 * number : 4 + 3 * number]
            if happened:
                value = high << 32 | low % 2**32
                return "".join(x if isinstance(x, str) else str(value if x is None else value_of(x)) for x in parts)
        return None
