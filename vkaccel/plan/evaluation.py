"""Checks a plan's guards and works out its sizes for one run, in straight-line Python that is compiled once."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vkaccel.plan.polynomials import Polynomial
from vkaccel.plan.specs import Array, Shape
from vkaccel.plan.symbolic import Dimension, Element, Guard, Symbolic, Trace

# The elements of the tensors that the host has read, by an input's name or a Read's key. A float is its bits.
Contents: TypeAlias = Mapping[Hashable, Sequence[int]]


def elements_of(values: Array) -> list[int]:
    """An array's elements as integers, with a float as its bits."""
    whole = values.dtype.kind in "biu" and values.dtype != np.uint64
    return list(values.view(values.dtype if whole else f"i{values.itemsize}").astype(np.int64).ravel().tolist())


class Sizes(NamedTuple):
    """Those of one run. One that depends on a Read which is still to come is 0."""

    values: list[int]
    array: Array  # the same values
    preferred: bool  # whether the plan's choices of kernel suit them


class Evaluator:
    def __init__(self, trace: Trace, input_shapes: Sequence[Shape], sizes: Iterable[int], reads: Sequence[Hashable]):
        """`sizes` are those to work out. `reads` are the keys of the plan's Reads, in order."""
        self._trace, self._input_shapes, self._reads = trace, input_shapes, reads
        varying = dict.fromkeys(size for size in sizes if type(size) is Symbolic)
        self.places: dict[int, int] = {size: place for place, size in enumerate(varying)}
        self._functions: dict[int, Callable[[tuple[Shape, ...], Contents], Any]] = {}

    def __call__(self, shapes: tuple[Shape, ...], contents: Contents) -> Sizes | None:
        """None if the plan does not serve this run."""
        phase = next((number for number, key in enumerate(self._reads) if key not in contents), len(self._reads))
        if phase not in self._functions:
            self._functions[phase] = _Writer(self._trace, phase).function(self._input_shapes, self.places)
        try:
            found = self._functions[phase](shapes, contents)
        except LookupError:  # an input has another rank
            return None
        return found and Sizes(found[0], np.array(found[0], np.int64), found[1])

    def value(self, size: int, sizes: Sizes) -> int:
        return sizes.values[self.places[size]] if type(size) is Symbolic else size


class _Writer:
    """The source holds only numbers and names of its own. All else goes in by the namespace."""

    def __init__(self, trace: Trace, phase: int) -> None:
        self._trace, self._phase = trace, phase
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._namespace: dict[str, Any] = {}

    def function(self, input_shapes: Sequence[Shape], sizes: Iterable[int]) -> Any:
        shapes = "".join(f"({''.join(self._size(size) + ', ' for size in shape)}), " for shape in input_shapes)
        self._lines.append(f"if shapes != ({shapes}): return None")
        for condition in self._conditions(self._trace.guards):
            self._lines.append(f"if not {condition}: return None")
        values, preferences = ", ".join(map(self._size, sizes)), ", ".join(self._conditions(self._trace.preferences))
        self._lines.append(f"return [{values}], all([{preferences}])")
        exec("def evaluate(shapes, contents):\n " + "\n ".join(self._lines), self._namespace)
        return self._namespace.pop("evaluate")

    def _conditions(self, guards: Iterable[Guard]) -> Iterable[str]:
        known = (guard for guard in guards if self._trace.phase(guard.polynomial) <= self._phase)
        return (f"{self._sum(polynomial)} {relation} 0" for polynomial, relation in known)

    def _size(self, size: int) -> str:
        if not isinstance(size, Symbolic):
            return str(int(size))
        return self._sum(size.terms) if self._trace.phase(size.terms) <= self._phase else "0"

    def _sum(self, polynomial: Polynomial) -> str:
        terms = []
        for monomial, factor in polynomial:
            scale = [] if factor == 1 and monomial else [str(factor)]
            terms.append("*".join([*scale, self._product(monomial)] if monomial else scale))
        return "+".join(terms)

    def _product(self, monomial: tuple[int, ...]) -> str:
        if monomial not in self._names:
            last = monomial[-1:]
            single = monomial == last
            text = self._variable(*last) if single else f"{self._product(monomial[:-1])}*{self._product(last)}"
            self._names[monomial] = name = f"x{len(self._names)}"
            self._lines.append(f"{name} = {text}")
        return self._names[monomial]

    def _variable(self, number: int) -> str:
        variable = self._trace.variables[number]
        if isinstance(source := variable.source, Dimension):
            return f"shapes[{source.input}][{source.axis}]"
        if isinstance(source, Element):
            return f"contents[{self._named(source.read)}][{source.place}]"
        arguments = (self._size(x) if isinstance(x, int | Symbolic) else self._named(x) for x in variable.arguments)
        return f"{self._named(source)}({', '.join(arguments)})"

    def _named(self, thing: object) -> str:
        self._namespace[name := f"given{id(thing)}"] = thing
        return name
