"""ONNX's protocol buffers, as plain values that are quick to go through again."""

import graphlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

from vkaccel.errors import InputError, InvalidGraphError, UnsupportedError
from vkaccel.files import ModelFiles
from vkaccel.formats.onnx.wire import LENGTH_KEY, OFFSET_KEY
from vkaccel.plan.specs import Array, DType

Schema: TypeAlias = Any  # an OpSchema, whose type stubs lack its functions

MAX_NESTING = 32  # of subgraphs and functions
MAX_NODES = 100_000


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    domain: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opsets: Mapping[str, int]
    protos: Sequence[AttributeProto]  # of the attributes, if it may be expanded as a function

    @cached_property
    def schema(self) -> Schema | None:
        return schema_of(self.kind, self.opsets.get(self.domain, 0), self.domain)

    @property
    def version(self) -> int:
        return self.schema.since_version if self.schema else 0

    @cached_property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return (*filter(None, self.inputs), *(name for body in self.bodies for name in body.captures))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "schema"}  # which cannot be pickled

    def __str__(self) -> str:
        return f"{self.kind} {next(filter(None, self.outputs), '')!r}"


@dataclass(frozen=True, eq=False)
class Body:
    """A graph or a function, with only the nodes that its outputs need, in an order that can run."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    initializers: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def captures(self) -> tuple[str, ...]:
        own = {*self.inputs, *self.initializers, *(name for node in self.nodes for name in node.outputs)}
        read = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return tuple(name for name in dict.fromkeys(read) if name not in own)


@cache
def schema_of(kind: str, version: int, domain: str) -> Schema | None:
    return defs.get_schema(kind, version, domain) if defs.has(kind, version, domain) else None


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise UnsupportedError(f"the model has over {MAX_NODES:,} nodes, with its functions and loops written out")


def dtype_of(code: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise InvalidGraphError(f"{code} is not an element type that onnx {onnx.__version__} knows") from None


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): min(max(entry.version, 0), 2**31 - 1) for entry in imports}


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode()


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


@dataclass(frozen=True)
class Parser:
    opsets: Mapping[str, int]
    files: ModelFiles
    path: Path | None = None  # of the model's file
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # within a function: its attributes

    def graph(self, proto: onnx.GraphProto) -> Body:
        if proto.sparse_initializer:
            raise UnsupportedError("the model has sparse initializers; store them as dense tensors")
        initializers = {text(tensor.name): self.tensor(tensor) for tensor in proto.initializer}
        inputs, outputs = (tuple(text(value.name) for value in values) for values in (proto.input, proto.output))
        if len(initializers) < len(proto.initializer) or len(set(inputs)) < len(inputs):
            raise InvalidGraphError("two of a graph's inputs, or two of its initializers, have the same name")
        return Body(inputs, self._nodes(proto.node, {*inputs, *initializers}, outputs), outputs, initializers)

    def function(self, proto: onnx.FunctionProto, call: Node) -> Body:
        arguments = {attribute.name: attribute for attribute in proto.attribute_proto}
        if call.schema is not None:
            arguments |= {name: own.default_value for name, own in call.schema.attributes.items()}
        arguments |= {attribute.name: attribute for attribute in call.protos}
        inner = Parser({**call.opsets, **opsets_of(proto.opset_import)}, self.files, self.path, arguments)
        inputs, outputs = tuple(map(text, proto.input)), tuple(map(text, proto.output))
        # An output that the call leaves out may have no node to give it.
        wanted = tuple(own if name else "" for own, name in zip(outputs, call.outputs, strict=False))
        return Body(inputs, inner._nodes(proto.node, set(inputs), wanted), wanted)

    def _nodes(self, protos: Sequence[onnx.NodeProto], given: set[str], outputs: Sequence[str]) -> tuple[Node, ...]:
        check_node_count(len(protos))
        nodes, producers = list(map(self._node, protos)), dict[str, Node]()
        for node in nodes:
            for name in filter(None, node.outputs):
                if name in given or name in producers:
                    raise InvalidGraphError(f"tensor {name!r} is given a value twice")
                producers[name] = node
        places = {node: place for place, node in enumerate(nodes)}
        earlier = {node: [producers[name] for name in node.reads if name in producers] for node in nodes}
        if any(places[other] >= places[node] for node, others in earlier.items() for other in others):
            try:
                nodes = list(graphlib.TopologicalSorter(earlier).static_order())
            except graphlib.CycleError as error:
                raise InvalidGraphError(f"{error.args[1][0]} depends on a cycle of nodes") from None
        needed, live = {producers[name] for name in outputs if name in producers}, []
        for node in reversed(nodes):
            if node in needed:
                live.append(node)
                needed.update(earlier[node])
        return tuple(reversed(live))

    def _node(self, proto: onnx.NodeProto) -> Node:
        protos = []
        for attribute in proto.attribute:
            if attribute.ref_attr_name:
                name, attribute = attribute.name, self.arguments.get(attribute.ref_attr_name, AttributeProto())
                attribute = AttributeProto.FromString(attribute.SerializeToString())
                attribute.name = name
            if attribute.type != AttributeProto.UNDEFINED:
                protos.append(attribute)
        attributes = {text(attribute.name): self._attribute(attribute) for attribute in protos}
        inputs, outputs = (tuple(map(text, names)) for names in (proto.input, proto.output))
        node = Node(text(proto.op_type), _domain(proto.domain), inputs, outputs, attributes, self.opsets, [])
        if node.schema is not None:
            _check(node, node.schema, protos)
        if node.schema is None or node.schema.has_function or node.schema.has_context_dependent_function:
            # Copies, since a part of a message keeps all of it in memory.
            object.__setattr__(node, "protos", [AttributeProto.FromString(a.SerializeToString()) for a in protos])
        return node

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.tensor(attribute.t)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.INT | AttributeProto.FLOAT:
                return helper.get_attribute_value(attribute)
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(helper.get_attribute_value(attribute))
        return None  # no operator that can run has such an attribute

    def tensor(self, proto: TensorProto) -> Array:
        dtype, shape = dtype_of(proto.data_type), list(proto.dims)
        if min(shape, default=0) < 0:
            raise InvalidGraphError(f"tensor {proto.name!r} has shape {shape}")
        try:
            if (raw := self._stored_apart(proto, math.prod(shape) * dtype.itemsize)) is None:
                return numpy_helper.to_array(proto)
            if dtype.itemsize > 1 or dtype.kind in "biu" or dtype.name.startswith("float8"):  # not packed in bytes
                return np.frombuffer(raw, dtype).reshape(shape)
            return numpy_helper.to_array(TensorProto(dims=shape, data_type=proto.data_type, raw_data=bytes(raw)))
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise InvalidGraphError(f"tensor {proto.name!r} does not hold values for {dtype} {shape}") from error

    def _stored_apart(self, proto: TensorProto, most_bytes: int) -> memoryview | None:
        """The bytes of a tensor that is large or external. They are not read yet."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        if proto.data_location != TensorProto.EXTERNAL:
            is_large = entries.keys() >= {OFFSET_KEY, LENGTH_KEY}
            return self.files.main[int(entries[OFFSET_KEY]) :][: int(entries[LENGTH_KEY])] if is_large else None
        location, offset = text(entries.get("location", "")), int(entries.get("offset", 0))
        if self.path is None:
            raise InputError(f"the model keeps its weights in {location!r}, so load it by its path, not as bytes")
        # A download cache links both the model and its data into one other folder.
        folders = Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent
        file = Path(os.path.realpath(self.path.parent / location))
        if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(file.is_relative_to, folders)):
            raise InvalidGraphError(f"tensor {proto.name!r} is kept in {location!r}, outside the model's folder")
        if not file.is_file():
            raise InputError(f"the model keeps its weights in {location!r}, which is not beside it; fetch that too")
        try:
            data = self.files.read(file)
        except OSError as error:
            raise InputError(f"cannot read {location!r}: {error.strerror}") from error
        length = int(entries.get("length", min(most_bytes, len(data) - offset)))
        if offset < 0 or not 0 <= length <= len(data) - offset:
            raise InvalidGraphError(f"{location!r} is too short for tensor {proto.name!r}; download it again")
        return data[offset : offset + min(length, most_bytes)]


@cache
def _signature(schema: Schema) -> tuple[dict[str, int], set[str], list[int]]:
    """The types of its attributes, those that it requires, and the places of the inputs that it requires."""
    optional = defs.OpSchema.FormalParameterOption.Optional
    return (
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        {name for name, attribute in schema.attributes.items() if attribute.required},
        [place for place, formal in enumerate(schema.inputs[: schema.min_input]) if formal.option != optional],
    )


def _check(node: Node, schema: Schema, attributes: Sequence[AttributeProto]) -> None:
    types, required, places = _signature(schema)
    if not schema.min_input <= len(node.inputs) <= schema.max_input or not all(node.inputs[i] for i in places):
        names = ", ".join(formal.name for formal in schema.inputs)
        raise InvalidGraphError(f"{node}: takes the inputs {names}, but has {list(node.inputs)}")
    if len(node.outputs) > schema.max_output:
        raise InvalidGraphError(f"{node}: gives at most {schema.max_output} outputs, but has {len(node.outputs)}")
    if wrong := [attribute.name for attribute in attributes if types.get(attribute.name) != attribute.type]:
        raise InvalidGraphError(f"{node}: version {node.version} has no attribute {wrong[0]!r} of that type")
    if missing := sorted(required - node.attributes.keys()):
        raise InvalidGraphError(f"{node}: its attribute {missing[0]!r} is missing")
    _check_bodies(node)


def _check_bodies(node: Node) -> None:
    """What a subgraph takes and gives must suit its node, even if no run ever enters it."""
    given, wanted = len(node.inputs), len(node.outputs)
    if node.kind == "Scan" and node.version < 9:
        return
    takes, gives = {"If": (0, wanted), "Loop": (max(given, 2), 1 + max(wanted, given - 2))}.get(
        node.kind, (given, wanted)
    )
    for body in node.bodies if node.kind in ("If", "Loop", "Scan") else ():
        required = [name for name in body.inputs if name not in body.initializers]
        if not len(required) <= takes <= len(body.inputs):
            raise InvalidGraphError(f"{node}: a subgraph must take {takes} inputs, but declares {list(body.inputs)}")
        if len(body.outputs) < gives or not all(body.outputs):
            raise InvalidGraphError(f"{node}: a subgraph must give {gives} outputs, but declares {list(body.outputs)}")
