"""Builds a Graph in Python, with inferred shapes."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from vkaccel.errors import InputError
from vkaccel.formats import write_model
from vkaccel.graph import dtypes, ir
from vkaccel.graph.arrays import as_array, as_reals, as_shape, converted
from vkaccel.graph.ir import Operator, unused_name
from vkaccel.graph.rules import PUBLIC_RULES, possible_results
from vkaccel.graph.signatures import Role, Rule, Typing, as_attribute, dtype_of, matching_typings
from vkaccel.graph.validate import check_tensor, validate
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec


class Graph(ir.Graph):
    """What `GraphBuilder.build` gives, and `vkaccel.load` takes."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a TOSA 1.0 flatbuffer. The file appears whole or not at all."""
        write_model(self, path)


class GraphBuilder:
    """Each method adds a tensor and returns its TensorSpec, which later calls take as an operand.

    Every operator is a method, in lower case: `builder.conv2d(x, weight, bias, stride=(2, 2))`.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, TensorSpec] = {}
        self._constants: dict[str, Array] = {}
        self._variables: dict[str, Array] = {}
        self._operators: list[Operator] = []
        self._inputs: list[TensorSpec] = []

    def input(self, name: str, shape: Iterable[int], dtype: DTypeLike = np.float32) -> TensorSpec:
        spec = TensorSpec(self._new_name(name, "input"), as_shape(shape), dtypes.as_dtype(dtype))
        self._inputs.append(self._declare(spec))
        return spec

    def constant(self, values: Any, dtype: DTypeLike | None = None, *, name: str | None = None) -> TensorSpec:
        """Copies `values`. Without a `dtype` they keep their own, except that float64 becomes float32."""
        array = _frozen(values, dtype, "the constant")
        spec = self._declare(TensorSpec(self._new_name(name, "constant"), array.shape, array.dtype))
        self._constants[spec.name] = array
        return spec

    def variable(self, name: str, initial: Any, dtype: DTypeLike | None = None) -> str:
        """Declares state that lasts between runs. Returns the name, which `variable_read` and `variable_write` take."""
        _check_name(name)
        array = _frozen(initial, dtype, f"variable {name!r}")
        check_tensor(TensorSpec(name, array.shape, array.dtype))
        self._adopt_variables({name: array})
        return name

    def variable_read(self, variable: str, *, name: str | None = None) -> TensorSpec:
        _check_name(variable)
        return self._append(Operator("VARIABLE_READ", (), (), {"name": variable}), name)[0]

    def variable_write(self, variable: str, value: TensorSpec) -> None:
        _check_name(variable)
        self._append(Operator("VARIABLE_WRITE", (self._own(value).name,), (), {"name": variable}), None)

    def operator(
        self, kind: str, /, *operands: Any, name: Any = None, dtype: DTypeLike | None = None, **options: Any
    ) -> Any:
        """Adds any operator. Returns its result, or a tuple from one that can give several.

        Operands go by position or by role, and values in place of one become a constant. Attributes go by name.
        `dtype` is the result's, where the operands leave a choice. `name` is the result's, or a sequence for several.
        """
        if not isinstance(kind, str) or kind not in PUBLIC_RULES:
            raise InputError(f"there is no operator {kind!r}; choose from {', '.join(sorted(PUBLIC_RULES))}")
        rule = PUBLIC_RULES[kind]
        given = _by_role(kind, rule, operands, options)
        attributes = {key: options.pop(key, default) for key, default in rule.attributes.items()}
        if options:
            known = ", ".join([*("*" * role.many + role.name for role in rule.roles), *rule.attributes])
            raise InputError(f"{kind} has no {next(iter(options))!r}, or has it twice; it takes {known}")
        tensors = [(role, self._own(value)) for role, value in given if isinstance(value, TensorSpec)]
        if given and not tensors:
            self._own(given[0][1])
        for index, (role, value) in enumerate(given):
            if role.type == "T" and not role.constant and all(known.type != "T" for known, _ in tensors):
                given[index] = role, self.constant(value)  # nothing else says what its dtype is
                tensors.append(given[index])
        element = tensors[0][1].dtype if tensors else dtypes.FP32
        attributes = {key: as_attribute(kind, key, value, element) for key, value in attributes.items()}

        typing = _typing(rule, Operator(kind, (), (), attributes), tensors, dtype)
        attributes = {key: typing.get(key) if value is None else value for key, value in attributes.items()}
        inputs = tuple(self._operand(role, value, typing, attributes) for role, value in given)
        results = self._append(
            Operator(kind, inputs, (), attributes), name, [dtype_of(r, typing) for r in rule.results]
        )
        return results[0] if len(rule.results) == 1 else results

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.islower() and method.upper() in PUBLIC_RULES:
            return partial(self.operator, method.upper())
        raise AttributeError(f"GraphBuilder has no method {method!r}", name=method, obj=self)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *map(str.lower, PUBLIC_RULES)})

    def build(self, *outputs: TensorSpec) -> Graph:
        tensors, constants, variables = dict(self._tensors), dict(self._constants), dict(self._variables)
        results = tuple(map(self._own, outputs))
        return validate(Graph(tensors, constants, tuple(self._operators), tuple(self._inputs), results, variables))

    def _operand(self, role: Role, value: Any, typing: Typing, attributes: Mapping[str, Any]) -> str:
        if isinstance(value, TensorSpec):
            return value.name
        if role.type == "any":
            return self.constant(value).name
        if role.type == "real":
            return self.constant(as_reals(value, role.name)).name
        dtype = dtype_of(role.type, typing)
        # TOSA keeps an unsigned zero-point's bits in a signed tensor.
        meant = dtypes.unsigned(dtype) if attributes.get(role.name.replace("_zp", "_unsigned")) else dtype
        array = converted(value, meant, role.name).view(dtype)
        array = array.reshape(-1) if role.constant else array
        if role.type != "shape":
            return self.constant(array).name
        name = self._new_name(None, "shape")
        self._tensors[name], self._constants[name] = TensorSpec(name, array.shape, dtype), array.copy()
        return name

    def _append(self, operator: Operator, names: Any, wanted: list[DType] | None = None) -> tuple[TensorSpec, ...]:
        operands = [self._tensors[name] for name in operator.inputs]
        options = possible_results(operator, operands, self._constants, self._variables)
        results: list[tuple[Shape, DType]] = next(
            o for o in options if not wanted or [dtype for _, dtype in o] == wanted
        )
        names = [None] * len(results) if names is None else names if isinstance(names, list | tuple) else [names]
        if len(names) != len(results):
            raise InputError(f"{operator.kind} gives {len(results)} results; pass as many names")
        for graph in operator.subgraphs.values():
            self._adopt_variables(graph.variables)
        stem = operator.kind.lower()
        specs = tuple(
            self._declare(TensorSpec(self._new_name(name, stem), *result))
            for name, result in zip(names, results, strict=True)
        )
        self._operators.append(replace(operator, outputs=tuple(spec.name for spec in specs)))
        return specs

    def _adopt_variables(self, variables: Mapping[str, Array]) -> None:
        for name, new in variables.items():
            old = self._variables.setdefault(name, new)
            if (old.shape, old.dtype, old.tobytes()) != (new.shape, new.dtype, new.tobytes()):
                raise InputError(f"variable {name!r} is declared twice, with different initial values")

    def _own(self, operand: object) -> TensorSpec:
        if isinstance(operand, list | tuple) and any(isinstance(item, TensorSpec) for item in operand):
            raise InputError("pass tensors one by one, not in a list; a * before the list does that")
        if not isinstance(operand, TensorSpec) or self._tensors.get(operand.name) != operand:
            found = operand if isinstance(operand, TensorSpec) else f"a value of type {type(operand).__name__}"
            raise InputError(f"{found} is not a tensor of this builder; make one with input() or constant()")
        return operand

    def _new_name(self, wanted: str | None, stem: str) -> str:
        if wanted is None:
            return unused_name(stem, self._tensors, len(self._tensors))
        _check_name(wanted)
        if wanted in self._tensors:
            raise InputError(f"the graph already has a tensor named {wanted!r}; choose another name")
        return wanted

    def _declare(self, spec: TensorSpec) -> TensorSpec:
        check_tensor(spec)
        self._tensors[spec.name] = spec
        return spec


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise InputError(f"a name is a string that is not empty, not {name!r}")


def _frozen(values: Any, dtype: DTypeLike | None, what: str) -> Array:
    array = as_array(values, what)
    array = converted(array, dtypes.dtype_for(array) if dtype is None else dtypes.as_dtype(dtype), what).copy()
    array.flags.writeable = False
    return array


def _by_role(kind: str, rule: Rule, operands: tuple[Any, ...], options: dict[str, Any]) -> list[tuple[Role, Any]]:
    """Takes the operands that are given by name out of `options`."""
    values = list(operands)
    for role in rule.roles[len(values) :]:
        if not (role.many or role.default is not None or role.name in options):
            raise InputError(f"{kind} needs its operand {role.name!r}")
        values += [] if role.many else [options.pop(role.name, role.default)]
    if (roles := rule.roles_for(len(values))) is None:
        raise InputError(f"{kind} takes {', '.join(role.name for role in rule.roles)}; pass attributes by name")
    return list(zip(roles, values, strict=True))


def _typing(rule: Rule, operator: Operator, tensors: list[tuple[Role, TensorSpec]], dtype: DTypeLike | None) -> Typing:
    typings = matching_typings(rule, operator, tensors)
    if not rule.results:
        return typings[0]
    by_result = {dtype_of(rule.results[0], typing): typing for typing in reversed(typings)}
    if dtype is None and len(by_result) == 1:
        return typings[0]
    wanted = typings[0]["T"] if dtype is None else dtypes.as_dtype(dtype)
    if wanted not in by_result:
        raise InputError(f"{operator.kind} of these operands needs dtype= one of {dtypes.names(tuple(by_result))}")
    return by_result[wanted]
