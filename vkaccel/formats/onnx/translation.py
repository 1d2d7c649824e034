"""Goes through the nodes of a model, a subgraph or a function, and has each translated."""

import inspect
from collections import ChainMap, Counter
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx
from onnx import defs, helper

from vkaccel.errors import Error, InvalidGraphError, TypeMismatchError, UnsupportedError
from vkaccel.formats.onnx.context import current_import
from vkaccel.formats.onnx.operators import TRANSLATORS
from vkaccel.formats.onnx.operators.registry import Call, Translator
from vkaccel.formats.onnx.precision import declared_type, labelled, operands_for, rounded, widened
from vkaccel.formats.onnx.protos import (
    MAX_NESTING,
    MAX_NODES,
    Body,
    Node,
    Parser,
    Schema,
    check_node_count,
    dtype_of,
    schema_of,
)
from vkaccel.formats.onnx.values import Value
from vkaccel.plan.sizes import is_static
from vkaccel.plan.specs import DType

# Before this, operators broadcast in another way.
OLDEST_OPSET = 7
_NODES_A_CALL = 8  # what a call or a turn costs beside its own nodes
# What NumPy and a translator raise when a node's inputs or attributes do not suit it.
_MISUSE = (ValueError, TypeError, LookupError, ArithmeticError)


@dataclass
class Translation:
    parser: Parser
    functions: Mapping[tuple[str, str], onnx.FunctionProto]  # the model's own, by domain and name
    nodes_left: int = MAX_NODES
    depth: int = 0

    def missing(self, nodes: Iterable[Node]) -> Counter[str]:
        """The operators that cannot run. Those in a function that depends on its inputs' types show only later."""
        found, seen, pending = Counter[str](), set[tuple[str, str]](), list(nodes)
        while pending:
            node = pending.pop()
            pending += [inner for body in node.bodies for inner in body.nodes]
            key, schema = (node.domain, node.kind), node.schema
            if key in self.functions or (_translator(node) is None and schema and schema.has_function):
                if key not in seen:
                    seen.add(key)
                    pending += self._function(node, []).nodes
            elif _translator(node) is None and not (schema and schema.has_context_dependent_function):
                version = f" of opset {node.opsets.get('', 0)}" * (not node.domain and node.kind in TRANSLATORS)
                found[".".join(filter(None, key)) + version] += 1
        return found

    def run(
        self, nodes: Iterable[Node], scope: MutableMapping[str, Value | None], to_round: Container[str] = ()
    ) -> None:
        """Adds the nodes' results to the scope. Those in `to_round` get their declared type at once."""
        draft = current_import.get()
        for node in nodes:
            self._spend(1)
            if not self.depth:
                draft.stem = next(filter(None, node.outputs))
            try:
                rounds = all(name in to_round for name in node.outputs if name)
                results = self._results(node, [lookup(scope, name) for name in node.inputs], scope, rounds)
            except Error as error:
                raise type(error)(f"{node}: {error}") from error
            except MemoryError as error:
                raise UnsupportedError(f"{node}: the host has too little memory to plan it") from error
            except _MISUSE as error:
                raise InvalidGraphError(f"{node}: {error}") from error
            for name, value in zip(node.outputs, results, strict=False):
                if name:
                    scope[name] = rounded(value) if value and name in to_round else value

    def inline(
        self, body: Body, inputs: Sequence[Value | None], outer: Mapping[str, Value | None]
    ) -> list[Value | None]:
        if self.depth >= MAX_NESTING:
            raise UnsupportedError(f"subgraphs and functions are nested over {MAX_NESTING} deep")
        own: dict[str, Value | None] = dict.fromkeys(body.inputs)
        own |= {name: Value.of(array, name=name) for name, array in body.initializers.items()}
        own |= zip(body.inputs, inputs, strict=False)
        scope = ChainMap(own, {name: outer[name] for name in body.captures if name in outer})
        self._spend(_NODES_A_CALL)
        self.depth += 1
        try:
            self.run(body.nodes, scope)
        finally:
            self.depth -= 1
        return [lookup(scope, name) for name in body.outputs]

    def _spend(self, nodes: int) -> None:
        self.nodes_left -= nodes
        check_node_count(MAX_NODES - self.nodes_left)

    def _results(
        self, node: Node, inputs: list[Value | None], scope: Mapping[str, Value | None], rounds: bool
    ) -> Sequence[Value | None]:
        if node.schema is None or (node.domain, node.kind) in self.functions:
            return self.inline(self._function(node, inputs), inputs, {})

        def subgraph(body: Body, given: Sequence[Value | None]) -> list[Value | None]:
            return [x and rounded(x) for x in self.inline(body, given, scope)]

        _check_types(node.schema, inputs)
        results = self._translated(Call(node, subgraph, rounds), operands_for(node, inputs, rounds))
        return labelled(node, inputs, results)

    def _translated(self, call: Call, inputs: list[Value | None]) -> Sequence[Value | None]:
        node = call.node
        if (translator := _translator(node)) is not None:
            while inputs and inputs[-1] is None:
                inputs.pop()
            extra = {"call": call} if "call" in _parameters(translator) else {}
            made = translator(*inputs, **node.attributes, **extra)
            if made is not None:  # or it leaves this case to the operator's function
                return [made] if isinstance(made, Value) else made
        inputs = [x and widened(x) for x in inputs]  # or the function's own Casts would round its steps
        return self.inline(self._function(node, inputs), inputs, {})

    def _function(self, node: Node, inputs: Sequence[Value | None]) -> Body:
        if (node.domain, node.kind) in self.functions:
            return self.parser.function(self.functions[node.domain, node.kind], node)
        schema, opset, data = node.schema, node.opsets.get(node.domain, 0), b""
        if schema and schema.has_function:
            data = schema.get_function_with_opset_version(_latest(schema.function_opset_versions, opset))
        elif schema and schema.has_context_dependent_function:
            call = helper.make_node(node.kind, node.inputs, node.outputs, domain=node.domain)
            call.attribute.extend(node.protos)
            types = list(_types(inputs, len(node.inputs)))
            version = _latest(schema.context_dependent_function_opset_versions, opset)
            try:
                data = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), types
                )
            except (RuntimeError, onnx.shape_inference.InferenceError, defs.SchemaError) as error:
                raise InvalidGraphError(str(error)) from error
        proto = onnx.FunctionProto.FromString(data)
        if not proto.node:
            raise UnsupportedError("this version cannot run that operator" + ", given these inputs" * bool(data))
        return self.parser.function(proto, node)


def lookup(scope: Mapping[str, Value | None], name: str) -> Value | None:
    if name and name not in scope:
        raise InvalidGraphError(f"nothing gives tensor {name!r} a value")
    return scope[name] if name else None


def _latest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _types(inputs: Sequence[Value | None], count: int) -> Iterator[bytes]:
    for x in [*inputs, *[None] * count][:count]:
        declared = onnx.TypeProto()
        if x is not None:
            shape = [size if is_static(size) else None for size in x.shape]
            declared = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
        yield declared.SerializeToString()


@cache
def _parameters(translator: Translator) -> frozenset[str]:
    """The attributes that it takes."""
    return frozenset(inspect.signature(translator).parameters)


def _translator(node: Node) -> Translator | None:
    translator = None if node.domain or node.schema is None else TRANSLATORS.get(node.kind)
    oldest = schema_of(node.kind, 11 if node.kind == "Resize" else OLDEST_OPSET, "")
    current = oldest is None or node.version >= oldest.since_version
    return translator if translator and current and _takes(_parameters(translator), node) else None


def _takes(parameters: frozenset[str], node: Node) -> bool:
    return "attributes" in parameters or node.attributes.keys() <= parameters


@cache
def _constraints(schema: Schema) -> list[tuple[str, str, frozenset[DType]]]:
    """For each input: its name, the type variable that it shares with others, and the dtypes that it may have."""
    codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
    return [
        (x.name, x.type_str * x.is_homogeneous, frozenset(dtype_of(codes[name]) for name in x.types if name in codes))
        for x in schema.inputs
    ]


def _check_types(schema: Schema, inputs: Sequence[Value | None]) -> None:
    constraints, bound = _constraints(schema), dict[str, DType]()
    for place, x in enumerate(inputs):
        name, variable, allowed = constraints[min(place, len(constraints) - 1)]
        if x is None:
            continue
        dtype = declared_type(x)
        if dtype not in allowed or (variable and bound.setdefault(variable, dtype) != dtype):
            wanted = bound[variable] if dtype in allowed else ", ".join(sorted(map(str, allowed)))
            raise TypeMismatchError(f"{name} is {dtype}, but must be {wanted}")
