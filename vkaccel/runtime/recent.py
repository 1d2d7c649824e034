"""A bounded cache of Programs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

# How many Programs are kept, and how much working memory they may hold before one more is made.
CACHED_PROGRAMS, CACHED_BYTES = 32, 512 * 2**20


class Weighed(Protocol):
    @property
    def working_bytes(self) -> int: ...


Value = TypeVar("Value", bound=Weighed)


class Recent(Generic[Value]):
    """Threads may share it. To make room, it forgets the values that were used longest ago."""

    def __init__(self) -> None:
        self._values = OrderedDict[Hashable, Value]()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()  # first, so that it can share the pipelines of a value that it pushes out
        with self._lock:
            while len(self) >= CACHED_PROGRAMS or sum(x.working_bytes for x in self._values.values()) > CACHED_BYTES:
                self._values.popitem(last=False)
            return self._values.setdefault(key, value)

    def __len__(self) -> int:
        return len(self._values)
