"""The words that a plan's dispatches read: their uniform blocks, their workgroup counts, and its tables of sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vkaccel.plan.plan import Dispatch, Plan, Storage
from vkaccel.plan.sizes import is_static, round_up
from vkaccel.plan.specs import Array
from vkaccel.plan.symbolic import Symbolic

# The most that Vulkan lets a device ask of a binding's offset.
_ALIGNMENT_WORDS = 64


class Parameters:
    """Dispatches with equal words share them, so thirty layers of one form cost what one does."""

    def __init__(self, plan: Plan) -> None:
        self._words: list[int] = []
        self._offsets: dict[tuple[int, ...], int] = {}
        self.blocks: dict[Dispatch, tuple[int, int]] = {}  # the offset and the length, in bytes
        self.workgroups: dict[Dispatch, int] = {}  # the offsets of the counts that vary
        for dispatch in plan.dispatches:
            block = _packed(dispatch.kernel.module.parameters, dispatch.parameters)
            offset = self._add([*block, *dispatch.workgroups])
            self.blocks[dispatch] = offset, 4 * round_up(len(block) + 1, 4)
            if not is_static(*dispatch.workgroups):
                self.workgroups[dispatch] = offset + 4 * len(block)
        self.tables = {storage: self._add(_table(storage, elements)) for storage, elements in plan.tables.items()}

        self.varying = np.flatnonzero([type(word) is Symbolic for word in self._words])  # the places of those that do
        self.sizes = [self._words[place] for place in self.varying]
        self.fixed: Array = np.array([0 if type(x) is Symbolic else x % 2**32 for x in self._words], np.uint32)
        del self._words, self._offsets

    def _add(self, words: Sequence[int]) -> int:
        offset = self._offsets.setdefault(tuple(words), 4 * len(self._words))
        if offset == 4 * len(self._words):
            self._words += [*words, *[0] * (-len(words) % _ALIGNMENT_WORDS)]
        return offset


def _table(storage: Storage, elements: Iterable[int]) -> list[int]:
    wide = storage.spec.dtype.itemsize == 8
    words = [word for element in elements for word in ((element, element // 2**32) if wide else (element,))]
    return words + [0] * (storage.nbytes // 4 - len(words))


def _packed(layout: Mapping[str, int], parameters: Mapping[str, Any]) -> list[int]:
    """Whatever is not given is zero."""
    assert parameters.keys() <= layout.keys(), f"the kernel has parameters {list(layout)}"
    words: list[int] = []
    for name, length in layout.items():
        end = len(words) + length
        _flatten([parameters.get(name, 0)], words)
        assert len(words) <= end, f"{name} has {length} words"
        words += [0] * (end - len(words))
    return words


def _flatten(items: Iterable[Any], words: list[int]) -> None:
    for item in items:
        if isinstance(item, list | tuple):
            _flatten(item, words)
        else:
            words.append(item)
