"""A graph that vkaccel itself is writing. Unlike GraphBuilder, it is not held to TOSA's types and sizes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import FP32, Array, DType, Shape
from vkaccel.graph.inference import MAX_TENSOR_LIST
from vkaccel.graph.ir import Graph, Operator, TensorSpec, unused_name
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import FIXED_TYPES, Call
from vkaccel.graph.validate import check_operator_count


class Draft:
    def __init__(self, graph: Graph | None = None) -> None:
        """Takes the tensors of `graph`, but not its operators."""
        self.tensors = dict(graph.tensors if graph else {})
        self.constants = dict(graph.constants if graph else {})
        self.operators: list[Operator] = []
        self.producers: dict[str, Operator] = {}  # of the results of `add`
        self.stem = "value"  # of the names that it makes up
        self._declared: dict[Hashable, TensorSpec] = {}  # the constants

    def declare(self, shape: Shape, dtype: DType, name: str | None = None) -> TensorSpec:
        spec = TensorSpec(name or unused_name(self.stem, self.tensors, len(self.tensors)), shape, dtype)
        self.tensors[spec.name] = spec
        return spec

    def constant(self, values: Array) -> TensorSpec:
        key = (values.dtype, values.shape, values.tobytes()) if values.nbytes <= 128 else id(values)
        if key not in self._declared:
            spec = self._declared[key] = self.declare(values.shape, values.dtype)
            self.constants[spec.name] = values
        return self._declared[key]

    def add(
        self, kind: str, operands: Sequence[TensorSpec], shape: Shape, dtype: DType, **attributes: Any
    ) -> TensorSpec:
        """An operator with one result, which the caller has worked out."""
        check_operator_count(len(self.producers))
        result, inputs = self.declare(shape, dtype), tuple(spec.name for spec in operands)
        self.operators.append(Operator(kind, inputs, (result.name,), {**RULES[kind].attributes, **attributes}))
        self.producers[result.name] = self.operators[-1]
        return result

    def apply_all(
        self,
        kind: str,
        *operands: TensorSpec | Sequence[int] | None,
        dtype: DType | None = None,
        names: Sequence[str] = (),
        **attributes: Any,
    ) -> list[TensorSpec]:
        """An operand that is None or left out takes its default. Results have `dtype`, or else the first T's."""
        rule = RULES[kind]
        roles = rule.roles_for(len(operands)) or rule.roles
        given = dict(enumerate(operands))
        typed = (x for role, x in zip(roles, operands, strict=False) if role.type == "T")
        element = next((x.dtype for x in typed if isinstance(x, TensorSpec)), FP32)
        specs = []
        for index, role in enumerate(roles):
            if not isinstance(value := given.get(index), TensorSpec):
                array = np.array(role.default if value is None else value, FIXED_TYPES.get(role.type, element))
                value = self.constant(array.reshape(-1) if role.constant else array)
            specs.append(value)
        operator = Operator(kind, tuple(spec.name for spec in specs), (), {**rule.attributes, **attributes})
        inferred = rule.infer(Call(operator, roles, specs, self.constants, {}))
        if not isinstance(inferred, list):
            inferred = [TensorSpec("", inferred, dtype or FIXED_TYPES.get(name, element)) for name in rule.results]
        elif dtype is not None:
            inferred[0] = inferred[0]._replace(dtype=dtype)
        chosen = dict(enumerate(names))
        results = [self.declare(spec.shape, spec.dtype, chosen.get(index)) for index, spec in enumerate(inferred)]
        self.operators.append(replace(operator, outputs=tuple(spec.name for spec in results)))
        return results

    def apply(self, kind: str, *operands: TensorSpec | Sequence[int] | None, **options: Any) -> TensorSpec:
        return self.apply_all(kind, *operands, **options)[0]

    def reshaped(self, x: TensorSpec, shape: Shape) -> TensorSpec:
        return x if x.shape == shape else self.apply("RESHAPE", x, shape)

    def joined(self, parts: Sequence[TensorSpec], axis: int) -> TensorSpec:
        while len(parts) > 1:
            groups = (parts[first : first + MAX_TENSOR_LIST] for first in range(0, len(parts), MAX_TENSOR_LIST))
            parts = [self.apply("CONCAT", *group, axis=axis) for group in groups]
        return parts[0]

    @contextmanager
    def subgraph(self) -> Iterator[Callable[[Sequence[TensorSpec]], Graph]]:
        """Operators go to a subgraph meanwhile. The function that it yields makes that, given its outputs."""

        def finish(outputs: Sequence[TensorSpec]) -> Graph:
            written = {name for operator in self.operators for name in operator.outputs}
            read = (*(name for operator in self.operators for name in operator.reads), *(x.name for x in outputs))
            captures = tuple(name for name in dict.fromkeys(read) if name not in written)
            return Graph(self.tensors, {}, tuple(self.operators), (), tuple(outputs), captures=captures)

        outer, self.operators = self.operators, []
        try:
            yield finish
        finally:
            self.operators = outer

    def graph(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Graph:
        return Graph(self.tensors, self.constants, tuple(self.operators), tuple(inputs), tuple(outputs))
