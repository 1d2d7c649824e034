"""Builds a Graph in Python, with inferred shapes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkaccel.errors import InputError
from vkaccel.graph import dtypes
from vkaccel.graph.arrays import as_array, as_shape, converted
from vkaccel.graph.dtypes import Array, DType, Shape
from vkaccel.graph.ir import Graph, Operator, TensorSpec
from vkaccel.graph.rules import Call, infer
from vkaccel.graph.validate import check_tensor, validate


class GraphBuilder:
    """Each method adds a tensor and returns its TensorSpec, which later calls take as an operand."""

    def __init__(self) -> None:
        self._tensors: dict[str, TensorSpec] = {}
        self._constants: dict[str, Array] = {}
        self._operators: list[Operator] = []
        self._inputs: list[TensorSpec] = []

    def input(self, name: str, shape: Iterable[int], dtype: DTypeLike = np.float32) -> TensorSpec:
        spec = self._declare(self._new_name(name, "input"), as_shape(shape), dtypes.as_dtype(dtype))
        self._inputs.append(spec)
        return spec

    def constant(self, values: Any, dtype: DTypeLike | None = None, *, name: str | None = None) -> TensorSpec:
        """Copies `values`. Without a `dtype` they keep their own, except that float64 becomes float32."""
        array = as_array(values, "the constant")
        wanted = dtypes.dtype_for(array) if dtype is None else dtypes.as_dtype(dtype)
        array = converted(array, wanted, "the constant").copy()
        array.flags.writeable = False
        spec = self._declare(self._new_name(name, "constant"), array.shape, array.dtype)
        self._constants[spec.name] = array
        return spec

    def identity(self, x: TensorSpec, *, name: str | None = None) -> TensorSpec:
        return self._add("IDENTITY", [x], name)

    def matmul(self, a: TensorSpec, b: TensorSpec, *, name: str | None = None) -> TensorSpec:
        """[batch, M, K] times [batch, K, N]."""
        zero = self.constant([0], self._own(a).dtype)
        return self._add("MATMUL", [a, b, zero, zero], name)

    def build(self, *outputs: TensorSpec) -> Graph:
        results = tuple(dict.fromkeys(map(self._own, outputs)))
        graph = Graph(dict(self._tensors), dict(self._constants), tuple(self._operators), tuple(self._inputs), results)
        return validate(graph)

    def _add(self, kind: str, operands: list[TensorSpec], name: str | None) -> TensorSpec:
        name = self._new_name(name, kind.lower())
        operator = Operator(kind, tuple(self._own(operand).name for operand in operands), (name,))
        shape, allowed = infer(Call(operator, operands, self._constants))
        result = self._declare(name, shape, allowed[0])
        self._operators.append(operator)
        return result

    def _own(self, operand: object) -> TensorSpec:
        if not isinstance(operand, TensorSpec) or self._tensors.get(operand.name) != operand:
            found = operand if isinstance(operand, TensorSpec) else f"a value of type {type(operand).__name__}"
            raise InputError(f"{found} is not a tensor of this builder; make one with input() or constant()")
        return operand

    def _new_name(self, wanted: object, stem: str) -> str:
        if wanted is None:
            number = len(self._tensors)
            while f"{stem}_{number}" in self._tensors:
                number += 1
            return f"{stem}_{number}"
        if not isinstance(wanted, str) or not wanted:
            raise InputError(f"a tensor's name is a string that is not empty, not {wanted!r}")
        if wanted in self._tensors:
            raise InputError(f"the graph already has a tensor named {wanted!r}; choose another name")
        return wanted

    def _declare(self, name: str, shape: Shape, dtype: DType) -> TensorSpec:
        spec = TensorSpec(name, shape, dtype)
        check_tensor(spec)
        self._tensors[name] = spec
        return spec
