"""A graph that vkaccel itself is writing. Unlike GraphBuilder, it is not held to TOSA's types and sizes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from vkaccel.graph.dtypes import FP32, INT64
from vkaccel.graph.inference import MAX_TENSOR_LIST
from vkaccel.graph.ir import Graph, Operator, unused_name
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import FIXED_TYPES, Call
from vkaccel.graph.validate import check_operator_count
from vkaccel.plan.sizes import is_static, same_shape
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec


class Draft:
    def __init__(self, graph: Graph | None = None) -> None:
        """Takes the tensors of `graph`, but not its operators."""
        self.tensors = dict(graph.tensors if graph else {})
        self.constants = dict(graph.constants if graph else {})
        self.operators: list[Operator] = []  # of the graph or the subgraph that is being written
        self.producers: dict[str, Operator] = {}  # of the results of `add`
        self.stem = "value"  # of the names that it makes up
        self.in_subgraphs: set[str] = set()  # the tensors that the outermost graph cannot see
        self._outermost = self.operators
        self._shared: dict[Hashable, TensorSpec] = {}  # the constants and the tensors of sizes

    def declare(self, shape: Shape, dtype: DType, name: str | None = None) -> TensorSpec:
        spec = TensorSpec(name or unused_name(self.stem, self.tensors, len(self.tensors)), shape, dtype)
        self.tensors[spec.name] = spec
        if self.operators is not self._outermost:
            self.in_subgraphs.add(spec.name)
        return spec

    def constant(self, values: Array, name: str | None = None) -> TensorSpec:
        """It takes `name` if that is free."""
        key = (values.dtype, values.shape, values.tobytes()) if values.nbytes <= 128 else id(values)
        if key not in self._shared:
            spec = self._shared[key] = self.declare(values.shape, values.dtype, None if name in self.tensors else name)
            self.constants[spec.name] = values
        return self._shared[key]

    def sizes(self, elements: Sequence[int], shape: Shape | None = None, dtype: DType = INT64) -> TensorSpec:
        """A tensor whose elements may be Symbolic. A float is given as its bits."""
        shape = (len(elements),) if shape is None else shape
        if is_static(*elements):
            return self.constant(np.array(elements, f"i{dtype.itemsize}").view(dtype).reshape(shape))
        if (key := (dtype, shape, *elements)) not in self._shared:
            with self.outermost():
                self._shared[key] = self.add("SIZES", (), shape, dtype, result_shape=shape, elements=tuple(elements))
        return self._shared[key]

    def add(
        self, kind: str, operands: Sequence[TensorSpec], shape: Shape, dtype: DType, **attributes: Any
    ) -> TensorSpec:
        """An operator with one result, which the caller has worked out."""
        return self.add_all(kind, operands, [self.declare(shape, dtype)], **attributes)[0]

    def add_all(
        self, kind: str, operands: Sequence[TensorSpec], results: Sequence[TensorSpec], **attributes: Any
    ) -> Sequence[TensorSpec]:
        """An operator whose results the caller has declared."""
        check_operator_count(len(self.producers))
        inputs, outputs = (tuple(spec.name for spec in specs) for specs in (operands, results))
        self.operators.append(Operator(kind, inputs, outputs, {**RULES[kind].attributes, **attributes}))
        self.producers.update(dict.fromkeys(outputs, self.operators[-1]))
        return results

    def apply_all(
        self,
        kind: str,
        *operands: TensorSpec | None,
        dtype: DType | None = None,
        names: Sequence[str] = (),
        **attributes: Any,
    ) -> list[TensorSpec]:
        """An operand that is None or left out takes its default. Results have `dtype`, or else the first T's."""
        rule = RULES[kind]
        roles = rule.roles_for(len(operands)) or rule.roles
        given = dict(enumerate(operands))
        element = next((x.dtype for role, x in zip(roles, operands, strict=False) if x and role.type == "T"), FP32)
        specs = []
        for index, role in enumerate(roles):
            if (spec := given.get(index)) is None:
                array = np.array(role.default, FIXED_TYPES.get(role.type, element))
                spec = self.constant(array.reshape(-1) if role.constant else array)
            specs.append(spec)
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

    def apply(self, kind: str, *operands: TensorSpec | None, **options: Any) -> TensorSpec:
        return self.apply_all(kind, *operands, **options)[0]

    def reshaped(self, x: TensorSpec, shape: Shape, name: str | None = None) -> TensorSpec:
        if name is None and same_shape(x.shape, shape):
            return x
        return self.add_all("RESHAPE", [x, self.sizes(shape)], [self.declare(shape, x.dtype, name)])[0]

    def joined(self, parts: Sequence[TensorSpec], axis: int) -> TensorSpec:
        while len(parts) > 1:
            groups = (parts[first : first + MAX_TENSOR_LIST] for first in range(0, len(parts), MAX_TENSOR_LIST))
            parts = [self.apply("CONCAT", *group, axis=axis) for group in groups]
        return parts[0]

    @contextmanager
    def subgraph(self) -> Iterator[Callable[[Sequence[TensorSpec], Sequence[TensorSpec]], Graph]]:
        """Operators go to a subgraph meanwhile. The function that it yields makes it from inputs and outputs."""

        def finish(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Graph:
            own = {*(spec.name for spec in inputs), *(name for operator in self.operators for name in operator.outputs)}
            read = (*(name for operator in self.operators for name in operator.reads), *(x.name for x in outputs))
            captures = tuple(name for name in dict.fromkeys(read) if name not in own)
            return Graph(self.tensors, {}, tuple(self.operators), tuple(inputs), tuple(outputs), captures=captures)

        with self._writing([]):
            yield finish

    def outermost(self) -> AbstractContextManager[None]:
        """Operators go to the outermost graph meanwhile, ahead of the control flow that is being written."""
        return self._writing(self._outermost)

    @contextmanager
    def _writing(self, operators: list[Operator]) -> Iterator[None]:
        before, self.operators = self.operators, operators
        try:
            yield
        finally:
            self.operators = before

    def graph(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Graph:
        return Graph(self.tensors, self.constants, tuple(self.operators), tuple(inputs), tuple(outputs))
