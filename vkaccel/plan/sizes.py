"""Arithmetic and questions on sizes, which are ints or Symbolic. These add no guard unless they say so.

Where either answer would give right results, ask `same`, `is_multiple` or `hint`. Keep `==` and `<` for what a result
depends on, since they add a guard.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vkaccel.plan.polynomials import Interval
from vkaccel.plan.symbolic import ANY_INT64, Guard, Symbolic, interval_of

# A choice of kernel holds until a size is this many times past the threshold that decided it.
_HYSTERESIS = 4


def is_static(*sizes: int) -> bool:
    return Symbolic not in map(type, sizes)


def hint(size: int) -> int:
    """Its value in the run that the plan is made for."""
    return size.value if isinstance(size, Symbolic) else size


def same(a: int, b: int) -> bool:
    """Whether they are known to be equal in every run. False does not mean that they differ."""
    difference = a - b
    return difference.trace.is_always_zero(difference) if type(difference) is Symbolic else difference == 0


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def common_factor(*sizes: int) -> int:
    """The largest number that is known to divide them all."""
    known = (math.gcd(*(factor for _, factor in x.terms)) if isinstance(x, Symbolic) else x for x in sizes)
    return math.gcd(*known)


def is_multiple(size: int, divisor: int) -> bool:
    return same(size % divisor, 0)


def ceil_div(value: int, divisor: int) -> int:
    is_exact = type(divisor) is Symbolic and is_multiple(value, divisor)
    return value // divisor if is_exact else (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_within(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)


def power_of_two_over(least: int) -> int:
    """The smallest that is `least` or more."""
    return 1 << (least - 1).bit_length()


def computed(function: Callable[..., int], *arguments: Any, interval: Interval = ANY_INT64) -> int:
    """Calls a pure function, on the host and in each run if any argument is Symbolic."""
    trace = next((x.trace for x in arguments if isinstance(x, Symbolic)), None)
    return function(*arguments) if trace is None else trace.apply(function, arguments, interval)


def minimum(first: int, *others: int) -> int:
    for other in others:
        first = _extreme(min, first, other)
    return first


def maximum(first: int, *others: int) -> int:
    for other in others:
        first = _extreme(max, first, other)
    return first


def _extreme(pick: Callable[..., int], a: int, b: int) -> int:
    low, high = interval_of(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (pick is max) else b
    lows, highs = zip(interval_of(a), interval_of(b), strict=True)
    return computed(pick, a, b, interval=(pick(lows), pick(highs)))


def clipped(size: int, low: int, high: int | None = None) -> int:
    """It guards the side of each bound that the size is on, and so leaves a simple expression."""
    if size < low:
        return low
    return size if high is None or size <= high else high


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As NumPy's. It guards that sizes are equal, or which of them is 1."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(result) - len(shape)):
            if same(size, 1):
                continue
            if same(result[axis], 1) or (result[axis] != size and result[axis] == 1):
                result[axis] = size
            elif result[axis] != size and size != 1:
                raise ValueError(f"shape mismatch: {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
    if any(size < 0 for size in result):
        raise ValueError(f"shape {result} has a negative size")
    return tuple(result)


def prefer_at_most(size: int, most: int) -> None:
    """Past that, the plan is still right, but a new one is made if runs stay there."""
    if isinstance(room := most - size, Symbolic) and room.value >= 0:
        room.trace.preferences[Guard(room.terms, ">=")] = None


def usually_at_most(size: int, threshold: int) -> bool:
    """For a choice between two ways that are both right at any size."""
    if hint(size) <= threshold:
        prefer_at_most(size, _HYSTERESIS * threshold)
        return True
    prefer_at_most(threshold // _HYSTERESIS, size)
    return False


def is_at_least(size: int, least: int) -> bool:
    """For a choice between two ways that are both right at any size. One that varies counts as large."""
    return isinstance(size, Symbolic) or size >= least


def upper_bound(size: int) -> int:
    """An int that the size does not pass, for the number of passes of an algorithm. It guards a wide range."""
    bound = 256
    while not is_static(size) and hint(size) > bound:
        bound *= 16
    return bound if not is_static(size) and size <= bound else operator.index(size)


@dataclass(frozen=True, slots=True)
class Span:
    """A range whose ends may be Symbolic."""

    start: int
    size: int
    step: int = 1

    @property
    def last(self) -> int:
        return self.start + (self.size - 1) * self.step

    @property
    def stop(self) -> int:
        return self.start + self.size * self.step

    def part(self, start: int, stop: int) -> "Span":
        """As slicing with those, where `start` is inside it."""
        return Span(self.start + start * self.step, minimum(stop, self.size) - start, self.step)

    def reversed(self) -> "Span":
        return Span(self.last, self.size, -self.step)

    def pieces(self, most: int) -> list["Span"]:
        return [self.part(first, first + most) for first in range(0, self.size, most)]


def span(start: int, stop: int | None = None, step: int = 1) -> Span:
    """As `range`, for one that is not reversed and whose `stop` is not before its `start`."""
    return Span(0, start) if stop is None else Span(start, ceil_div(stop - start, step), step)


def sizes_of(spans: Iterable[Span]) -> tuple[int, ...]:
    return tuple(each.size for each in spans)
