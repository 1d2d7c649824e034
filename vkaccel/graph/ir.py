"""Graphs as immutable values."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vkaccel.graph.dtypes import Array, DType, Shape


class TensorSpec(NamedTuple):
    name: str
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        """TOSA operators have no names, so messages call them after their first result."""
        return f"{self.kind} {self.outputs[0]!r}" if self.outputs else self.kind


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Operators over named tensors. CONST is not an operator here: its values are in `constants`."""

    tensors: Mapping[str, TensorSpec]
    constants: Mapping[str, Array]
    operators: tuple[Operator, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a TOSA 1.0 flatbuffer. The file appears whole or not at all."""
        from vkaccel.formats import write_model  # formats depends on this module

        write_model(self, path)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<Graph of {len(self.operators)} operators: {inputs} -> {outputs}>"
