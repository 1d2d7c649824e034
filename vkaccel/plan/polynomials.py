"""Polynomials with integer coefficients. Each has one form, so equal ones compare equal."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the numbers of its variables, in order; () is the constant term
Polynomial: TypeAlias = tuple[tuple[Monomial, int], ...]  # the terms that are not zero, highest degree first
Interval: TypeAlias = tuple[int, int]  # both ends belong to it


def collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0])))


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def scaled(polynomial: Polynomial, factor: int) -> Polynomial:
    return tuple((monomial, coefficient * factor) for monomial, coefficient in polynomial) if factor else ()


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected((tuple(sorted(left + right)), p * q) for left, p in a for right, q in b)


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """By long division. None if something is left over."""
    quotient, (lead, lead_coefficient) = [], divisor[0]
    while dividend:
        monomial, coefficient = dividend[0]
        factors = list(monomial)
        for variable in lead:
            if variable not in factors:
                return None
            factors.remove(variable)
        if coefficient % lead_coefficient:
            return None
        quotient.append(term := (tuple(factors), coefficient // lead_coefficient))
        dividend = collected(dividend + scaled(product((term,), divisor), -1))
    return collected(quotient)


def substituted(polynomial: Polynomial, replacement: Callable[[int], Polynomial]) -> Polynomial:
    terms: list[tuple[Monomial, int]] = []
    for monomial, coefficient in polynomial:
        term = constant(coefficient)
        for variable in monomial:
            term = product(term, replacement(variable))
        terms += term
    return collected(terms)


def interval(polynomial: Polynomial, of_variable: Callable[[int], Interval]) -> Interval:
    """It holds every value that the polynomial can take, and perhaps more."""
    low = high = 0
    for monomial, coefficient in polynomial:
        ends = [coefficient]
        for variable in monomial:
            corners = [end * other for end in ends for other in of_variable(variable)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high
