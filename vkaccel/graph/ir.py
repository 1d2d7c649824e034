"""Graphs as immutable values."""

import math
import os
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from vkaccel.graph.dtypes import Array, DType, Shape

ANY_AXES = ("...",)  # the shape of an ONNX tensor whose rank is not declared


class NeedsValues(Exception):
    """A model's Graph depends on the values of these inputs, and not only on their shapes."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


class TensorSpec(NamedTuple):
    name: str
    shape: Shape  # in the specs of a Program with symbolic dimensions, each has its name here
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"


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
        """Whether it uses a variable, so that its place among others that do matters."""
        inner = (operator for graph in self.subgraphs.values() for operator in graph.operators)
        return self.kind in ("VARIABLE_READ", "VARIABLE_WRITE") or any(operator.stateful for operator in inner)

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a TOSA 1.0 flatbuffer. The file appears whole or not at all."""
        from vkaccel.formats import write_model  # formats depends on this module

        write_model(self, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Graph of {len(self.operators)} operators: {inputs} -> {outputs}>"
