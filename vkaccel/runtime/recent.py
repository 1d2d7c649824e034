"""A bounded cache."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from vkaccel.runtime.program import Program

Value = TypeVar("Value")

# How many Programs made for one shape are kept, and how much working memory they may hold before one more is made.
CACHED_PROGRAMS, CACHED_BYTES = 32, 512 * 2**20


class Recent(Generic[Value]):
    """Threads may share it. To make room, it forgets the values that were used longest ago."""

    def __init__(self, most: int, most_weight: float = math.inf, weight: Callable[[Value], int] = lambda _: 0) -> None:
        self._most, self._most_weight, self._weight = most, most_weight, weight
        self._values = OrderedDict[Hashable, Value]()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()  # first, so that it can share the pipelines of a value that it pushes out
        with self._lock:
            while len(self._values) >= self._most or self.weight() > self._most_weight:
                self._values.popitem(last=False)
            return self._values.setdefault(key, value)

    def weight(self) -> int:
        return sum(map(self._weight, list(self._values.values())))

    def __len__(self) -> int:
        return len(self._values)


def program_cache() -> "Recent[Program]":
    return Recent(CACHED_PROGRAMS, CACHED_BYTES, lambda program: program.working_bytes)
