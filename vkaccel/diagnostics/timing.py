"""Times a call."""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple


class Timing(NamedTuple):
    median: float
    fastest: float
    calls: int


def time_calls(call: Callable[[], object], seconds: float) -> Timing:
    """Repeats a call that is already warm for about `seconds`, and at least three times."""
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < 3 or perf_counter() < deadline:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return Timing(statistics.median(times), min(times), len(times))


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"
