"""Sizes that vary from run to run.

A model is compiled once, for the sizes of one run. A Symbolic stands in for an int meanwhile: it has that run's value,
and an expression for any other's. Arithmetic builds expressions. A comparison answers for the present values, and
records a guard: the plan serves only sizes that would give the same answer. Turning one into an int guards its very
value, so code that knows nothing of this is still right, though its plan serves fewer shapes.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from vkaccel.plan import polynomials
from vkaccel.plan.polynomials import Interval, Polynomial, collected, constant, scaled

ANY_INT64: Interval = (-(2**63), 2**63 - 1)


class NeedsExactSizes(Exception):
    """The model cannot be compiled for a range of sizes here, but can for the present ones."""


class Dimension(NamedTuple):
    input: int
    axis: int


class Element(NamedTuple):
    """One element of a tensor that the host reads."""

    read: Hashable
    place: int


@dataclass
class Variable:
    """An unknown of the polynomials: a number that each run gives, or a function of other sizes."""

    source: Dimension | Element | Callable[..., int]
    arguments: tuple[Any, ...]
    value: int
    interval: Interval
    phase: int  # how many reads from the device come before it is known


class Guard(NamedTuple):
    polynomial: Polynomial
    relation: Literal["==", "!=", ">="]  # to zero


class Trace:
    """The variables and the guards of one plan."""

    def __init__(self, exact: bool = False, learns: bool = True) -> None:
        """An `exact` trace gives plain ints. One that `learns` uses its guards to simplify later expressions."""
        self.exact, self._learns = exact, learns
        self.variables: list[Variable] = []
        self.guards: dict[Guard, None] = {}  # in order, since one may rule out a division by zero in the next
        self.preferences: dict[Guard, None] = {}  # where one fails, the plan is right but another would be faster
        self.decisions = 0  # the answers so far that other sizes could have changed
        self._sizes: dict[Polynomial, Symbolic] = {}
        self._functions: dict[Hashable, int] = {}
        self._solved: dict[int, Polynomial] = {}  # the variables that guards have shown to equal something simpler
        # Thirty layers ask the same questions. The answers are dropped when a guard teaches something new.
        self.memo: dict[Hashable, Any] = {}

    def given(self, source: Dimension | Element, value: int, interval: Interval, phase: int = 0) -> int:
        size = self._variable(Variable(source, (), value, interval, phase))
        self.guards[Guard(collected(_terms(size) + constant(-interval[0])), ">=")] = None
        self.guards[Guard(collected(scaled(_terms(size), -1) + constant(interval[1])), ">=")] = None
        return operator.index(size) if self.exact else size

    def apply(self, function: Callable[..., int], arguments: tuple[Any, ...], interval: Interval) -> int:
        key = (function, *arguments)
        if key not in self._functions:
            value = function(*(x.value if isinstance(x, Symbolic) else x for x in arguments))
            phase = max(self.phase(x.terms) for x in arguments if isinstance(x, Symbolic))
            self._functions[key] = self._variable(Variable(function, arguments, value, interval, phase))
        return self._functions[key]

    def _variable(self, variable: Variable) -> int:
        self.variables.append(variable)
        return self.size((((len(self.variables) - 1,), 1),))

    def size(self, polynomial: Polynomial) -> int:
        """An int if the polynomial is constant, and otherwise its one Symbolic."""
        polynomial = self._simplified(polynomial)
        if not polynomial or not polynomial[0][0]:
            return polynomial[0][1] if polynomial else 0
        if polynomial not in self._sizes:
            value = sum(
                factor * math.prod(self.variables[v].value for v in monomial) for monomial, factor in polynomial
            )
            self._sizes[polynomial] = Symbolic(self, polynomial, value)
        return self._sizes[polynomial]

    def _simplified(self, polynomial: Polynomial) -> Polynomial:
        while any(variable in self._solved for monomial, _ in polynomial for variable in monomial):
            polynomial = polynomials.substituted(polynomial, lambda v: self._solved.get(v, (((v,), 1),)))
        return polynomial

    def phase(self, polynomial: Polynomial) -> int:
        return max((self.variables[v].phase for monomial, _ in polynomial for v in monomial), default=0)

    def interval(self, size: "Symbolic") -> Interval:
        if (key := ("interval", size)) not in self.memo:
            self.memo[key] = polynomials.interval(self._simplified(size.terms), lambda v: self.variables[v].interval)
        found: Interval = self.memo[key]
        return found

    def is_always_zero(self, size: "Symbolic") -> bool:
        equalities = (Guard(size.terms, "=="), Guard(scaled(size.terms, -1), "=="))
        return size.value == 0 and self._learns and any(guard in self.guards for guard in equalities)

    def is_zero(self, size: "Symbolic") -> bool:
        low, high = self.interval(size)
        if low > 0 or high < 0:
            return False
        if self._record(Guard(size.terms, "!=" if size.value else "==")) and not size.value:
            self._solve(size.terms)
        return not size.value

    def is_negative(self, size: "Symbolic") -> bool:
        low, high = self.interval(size)
        if low < 0 <= high:
            holds = collected(scaled(size.terms, -1) + constant(-1)) if size.value < 0 else size.terms
            if self._record(Guard(holds, ">=")):
                self._tighten(holds)
        return size.value < 0

    @contextmanager
    def checking_limits(self) -> Iterator[None]:
        """A comparison meanwhile only refuses sizes, so it does not count among the decisions."""
        before = self.decisions
        yield
        self.decisions = before

    def _record(self, guard: Guard) -> bool:
        """Whether there may be something to learn from it."""
        self.decisions += 1
        is_new = guard not in self.guards
        self.guards[guard] = None
        return is_new and self._learns

    def _solve(self, zero: Polynomial) -> None:
        """If a variable stands alone in an equation, later expressions do without it."""
        uses, solutions = [variable for monomial, _ in zero for variable in monomial], []
        for monomial, factor in zero:
            if len(monomial) == 1 and uses.count(variable := monomial[0]) == 1:
                rest = tuple(term for term in zero if term[0] != monomial)
                solution = polynomials.exact_quotient(rest, constant(-factor))
                # What an early stage uses must not come to depend on a later read.
                if solution is not None and self.variables[variable].phase == self.phase(zero):
                    solutions.append((all(each > 0 for _, each in solution), variable, solution))
        if solutions:  # a sum keeps tighter intervals than a difference
            _, variable, self._solved[variable] = max(solutions)
            self.memo.clear()

    def _tighten(self, nonnegative: Polynomial) -> None:
        (monomial, factor), *rest = nonnegative
        if len(monomial) == 1 and factor > 0 and not any(other for other, _ in rest):
            variable, offset = self.variables[monomial[0]], sum(each for _, each in rest)
            variable.interval = max(variable.interval[0], -(offset // factor)), variable.interval[1]
            self.memo.clear()


def _terms(size: int) -> Polynomial:
    return size.terms if isinstance(size, Symbolic) else constant(size)


def interval_of(size: int) -> Interval:
    return size.trace.interval(size) if isinstance(size, Symbolic) else (size, size)


def _arithmetic(compute: Callable[[Trace, int, int], int], reflected: bool = False) -> Any:
    def method(self: "Symbolic", other: Any) -> Any:
        if type(other) is not Symbolic:
            if not hasattr(other, "__index__"):
                return NotImplemented
            other = operator.index(other)
        memo, key = self.trace.memo, (method, self, other)
        if (result := memo.get(key)) is None:
            result = memo[key] = compute(self.trace, other, self) if reflected else compute(self.trace, self, other)
        return result

    return method


def _sum(trace: Trace, a: int, b: int) -> int:
    return trace.size(collected(_terms(a) + _terms(b)))


def _difference(trace: Trace, a: int, b: int) -> int:
    return trace.size(collected(_terms(a) + scaled(_terms(b), -1)))


def _product(trace: Trace, a: int, b: int) -> int:
    return trace.size(polynomials.product(_terms(a), _terms(b)))


def _divided(trace: Trace, a: int, b: int) -> tuple[int, int]:
    """The quotient and the remainder."""
    a, b = a + 0, b + 0  # which simplifies them
    if not isinstance(a, Symbolic) and not isinstance(b, Symbolic):
        return divmod(a, b)
    if b == 0:
        raise ZeroDivisionError("integer division by zero")
    if b < 0:
        quotient, remainder = _divided(trace, -a, -b)
        return quotient, -remainder
    if (exact := polynomials.exact_quotient(_terms(a), _terms(b))) is not None:
        return trace.size(exact), 0
    whole = 0
    if not isinstance(b, Symbolic):  # the multiples of b come out, so that a quotient has one spelling
        whole = trace.size(collected((m, factor // b) for m, factor in _terms(a) if not m or factor % b == 0))
        a -= whole * b
    (low, high), (least, most) = interval_of(a), interval_of(b)
    if low >= 0 and high < least:
        return whole, a
    corners = [end // divisor for end in (low, high) for divisor in (max(least, 1), most)]
    quotient = trace.apply(operator.floordiv, (a, b), (min(corners), max(corners)))
    return whole + quotient, trace.apply(operator.mod, (a, b), (0, most - 1))


def _comparison(left_minus_right: Callable[[int, Any], int]) -> Any:
    """`a < b` is `a - b < 0`, and the others are said in those terms."""

    def method(self: "Symbolic", other: Any) -> bool:
        difference = left_minus_right(self, other)
        return self.trace.is_negative(difference) if isinstance(difference, Symbolic) else difference < 0

    return method


def _on_its_value(name: str) -> Any:
    return lambda self, *others: getattr(operator.index(self), name)(*map(operator.index, others))


class Symbolic(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """It is no subclass of int, or built-in functions would take its value without a guard."""

    __slots__ = ("terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Polynomial, value: int) -> None:
        self.trace, self.terms, self.value = trace, terms, value

    __add__ = __radd__ = _arithmetic(_sum)
    __mul__ = __rmul__ = _arithmetic(_product)
    __sub__, __rsub__ = _arithmetic(_difference), _arithmetic(_difference, reflected=True)
    __floordiv__, __rfloordiv__ = (_arithmetic(lambda *given: _divided(*given)[0], side) for side in (False, True))
    __mod__, __rmod__ = (_arithmetic(lambda *given: _divided(*given)[1], side) for side in (False, True))
    __lt__, __le__ = _comparison(lambda a, b: a - b), _comparison(lambda a, b: a - b - 1)
    __gt__, __ge__ = _comparison(lambda a, b: b - a), _comparison(lambda a, b: b - a - 1)
    __truediv__, __rtruediv__, __float__, bit_length = map(
        _on_its_value, ("__truediv__", "__rtruediv__", "__float__", "bit_length")
    )
    __hash__ = object.__hash__

    def __neg__(self) -> int:
        return 0 - self

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __pow__(self, exponent: float) -> Any:
        return math.prod([self] * exponent) if isinstance(exponent, int) else float(self) ** exponent

    def __eq__(self, other: object) -> bool:
        if not hasattr(other, "__index__"):
            return False
        difference = self - other
        return self.trace.is_zero(difference) if isinstance(difference, Symbolic) else difference == 0

    def __bool__(self) -> bool:
        return not self.__eq__(0)

    def __index__(self) -> int:
        self.__eq__(self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, style: str) -> str:
        return format(self.value, style)
