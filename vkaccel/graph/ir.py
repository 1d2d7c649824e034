"""Graphs as immutable values."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vkaccel.plan.specs import Array, TensorSpec

ANY_AXES = ("...",)  # the shape of an ONNX tensor whose rank is not declared


def unused_name(stem: str, taken: Container[str], number: int) -> str:
    while f"{stem}_{number}" in taken:
        number += 1
    return f"{stem}_{number}"


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its operands, and the tensors that its subgraphs take from around it."""
        return (*self.inputs, *(name for graph in self.subgraphs.values() for name in graph.captures))

    @cached_property
    def stateful(self) -> bool:
        """Whether it uses a variable or hands the host a value, so that its place among others that do matters."""
        inner = (operator for graph in self.subgraphs.values() for operator in graph.operators)
        return self.kind in ("READ", "VARIABLE_READ", "VARIABLE_WRITE") or any(operator.stateful for operator in inner)

    def __str__(self) -> str:
        """TOSA operators have no names, so messages call them after their first result."""
        kind = "+".join(member.kind for member in self.attributes.get("members", [self]))
        return f"{kind} {self.outputs[0]!r}" if self.outputs else kind


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Operators over named tensors.

    CONST and CONST_SHAPE are not operators here: their values are in `constants`, a shape as a vector of int64.
    Nor is VARIABLE: `variables` holds the initial values, under the names that VARIABLE_READ and VARIABLE_WRITE use.
    """

    tensors: Mapping[str, TensorSpec]
    constants: Mapping[str, Array]
    operators: tuple[Operator, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    variables: Mapping[str, Array] = field(default_factory=dict)  # those of its subgraphs too
    captures: tuple[str, ...] = ()  # the tensors that a subgraph takes from the graph around it

    def all_operators(self) -> Iterator[Operator]:
        for operator in self.operators:
            yield operator
            for graph in operator.subgraphs.values():
                yield from graph.all_operators()

    def constants_within(self, outer: Mapping[str, Array]) -> Mapping[str, Array]:
        """Its own constants, and those that it captures from `outer`."""
        return {**self.constants, **{name: outer[name] for name in self.captures if name in outer}}

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Graph of {len(self.operators)} operators: {inputs} -> {outputs}>"
