"""The time by which the present call must return. Every wait looks it up here, so that none can overlook it."""

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeVar

Result = TypeVar("Result")

_deadline = ContextVar("deadline", default=math.inf)


def within(seconds: float, call: Callable[..., Result], *arguments: Any) -> Result:
    """The waits inside the call raise TimeoutError once `seconds` have passed."""
    token = _deadline.set(min(_deadline.get(), perf_counter() + seconds))
    try:
        return call(*arguments)
    finally:
        _deadline.reset(token)


def time_left() -> float:
    return _deadline.get() - perf_counter()


def in_time(ended: bool) -> None:
    if not ended:
        raise TimeoutError("the time ran out before the run could start, behind an earlier job or a large copy")


class Lock:
    """A lock whose holder may take long, so that waiting for it obeys the deadline."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            in_time(self._lock.acquire(timeout=min(max(time_left(), 0), threading.TIMEOUT_MAX)))

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def unhurried(call: Callable[..., Result], *arguments: Any) -> Result:
    """For work that would be lost if it stopped halfway. No deadline holds inside it."""
    token = _deadline.set(math.inf)
    try:
        return call(*arguments)
    finally:
        _deadline.reset(token)
