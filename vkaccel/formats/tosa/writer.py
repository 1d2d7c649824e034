"""A Graph to a TOSA 1.0 flatbuffer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import flatbuffers
import numpy as np

from vkaccel.formats.tosa import custom, schema, values
from vkaccel.formats.tosa.schema import (
    BlockField,
    GraphField,
    OperatorField,
    RegionField,
    ShapeField,
    TensorField,
    VersionField,
)
from vkaccel.graph.ir import Graph, Operator, unused_name
from vkaccel.graph.signatures import ATTRIBUTE_KINDS, CHOICES
from vkaccel.graph.validate import shape_operands
from vkaccel.plan.specs import Array, TensorSpec

# A flatbuffer holds 2 GiB at most. Past this many bytes, values go after it, where the schema can point to them.
MAX_INLINE_BYTES = 2**31 - 2**27
_ALIGNMENT = 16

_DTYPE_CODES = {dtype: code for code, dtype in schema.DTYPES.items()}
_OPERATOR_CODES = {kind: code for code, kind in schema.OPERATORS.items()}


def write_tosa(graph: Graph, file: BinaryIO) -> None:
    arrays = (
        array for part in _with_subgraphs(graph) for array in (*part.constants.values(), *graph.variables.values())
    )
    if sum(array.nbytes for array in arrays) <= MAX_INLINE_BYTES:
        file.write(_Writer(graph).file())
        return
    # The flatbuffer's size does not depend on the offsets in it, so a first pass finds where the values start.
    writer = _Writer(graph, values_at=len(_Writer(graph, values_at=_ALIGNMENT).file()))
    file.write(writer.file())
    for offset, raw in writer.trailing_values:
        file.seek(offset)
        file.write(raw.data)


def _with_subgraphs(graph: Graph) -> list[Graph]:
    """Each once, however often it is used."""
    found, seen = [graph], {graph}
    for part in found:
        for inner in (inner for operator in part.operators for inner in operator.subgraphs.values()):
            if inner not in seen:
                seen.add(inner)
                found.append(inner)
    return found


class _Writer:
    def __init__(self, graph: Graph, values_at: int | None = None) -> None:
        self._main, self._values_at = graph, values_at
        self._builder = flatbuffers.Builder()
        self.trailing_values: list[tuple[int, Array]] = []
        parts = _with_subgraphs(graph)
        self._block_names = {part: f"block_{number}" if number else "main" for number, part in enumerate(parts)}
        taken = {name for part in parts for name in part.tensors}
        self._variable_tensors: dict[str, str] = {}
        for variable in graph.variables:
            self._variable_tensors[variable] = unused_name(variable, taken, 0) if variable in taken else variable
            taken.add(self._variable_tensors[variable])

    def file(self) -> bytearray:
        regions = [
            self._table(
                {RegionField.name: self._string(name), RegionField.blocks: self._list([self._block(part, name)])}
            )
            for part, name in self._block_names.items()
        ]
        numbers: dict[int, int] = {VersionField.major: 1, VersionField.minor: 0, VersionField.patch: 0}
        version = self._table({}, Int32=numbers, Bool={VersionField.draft: False})
        root = self._table({GraphField.version: version, GraphField.regions: self._list(regions)})
        self._builder.Finish(root, schema.IDENTIFIER)
        return bytearray(self._builder.Output())

    def _block(self, graph: Graph, name: str) -> int:
        shapes = shape_operands(graph) | {name for name, spec in graph.tensors.items() if spec.shape == (0,)}
        own = [spec for spec in graph.tensors.values() if spec.name not in graph.captures]
        tensors = [self._tensor(spec, graph.constants.get(spec.name)) for spec in own if spec.name not in shapes]
        for variable, initial in self._main.variables.items():
            spec = TensorSpec(self._variable_tensors[variable], initial.shape, initial.dtype)
            tensors.append(self._tensor(spec, initial, variable))
        constants = [Operator("CONST_SHAPE" if name in shapes else "CONST", (), (name,)) for name in graph.constants]
        return self._table(
            {
                BlockField.name: self._string(name),
                BlockField.operators: self._list([self._operator(graph, op) for op in (*constants, *graph.operators)]),
                BlockField.tensors: self._list(tensors),
                BlockField.inputs: self._strings(spec.name for spec in graph.inputs),
                BlockField.outputs: self._strings(spec.name for spec in graph.outputs),
                BlockField.shapes: self._list(
                    [self._shape(spec, graph.constants.get(spec.name)) for spec in own if spec.name in shapes]
                ),
            }
        )

    def _operator(self, graph: Graph, operator: Operator) -> int:
        if operator.kind.startswith("VARIABLE"):  # the form that the reference model runs
            variable = (self._variable_tensors[operator.attributes["name"]],)
            operator = Operator("IDENTITY", operator.inputs or variable, operator.outputs or variable)
        operator = custom.wrapped(operator)
        fields: dict[str, dict[int, int]] = defaultdict(dict)
        for slot, name in enumerate(schema.attribute_fields(operator.kind)):
            kind, fields[kind][slot] = self._attribute(graph, operator, name)
        code = _OPERATOR_CODES[operator.kind]
        children: dict[int, int] = {
            OperatorField.attribute: self._table(fields.pop("child", {}), **fields),
            OperatorField.inputs: self._strings(operator.inputs),
            OperatorField.outputs: self._strings(operator.outputs),
        }
        return self._table(children, Uint32={OperatorField.op: code}, Uint8={OperatorField.attribute_type: code})

    def _attribute(self, graph: Graph, operator: Operator, name: str) -> tuple[str, int]:
        """How the attribute is stored, and its number or its place in the file."""
        value: Any = operator.attributes[name]
        match ATTRIBUTE_KINDS[name]:
            case "integer":
                return "Int32", value
            case "flag":
                return "Bool", value
            case "choice":
                return "Uint32", CHOICES[name].index(value) + 1
            case "dtype":
                return "Uint32", _DTYPE_CODES[value]
            case "integers":
                return "child", self._builder.CreateNumpyVector(np.array(value, "<i4"))
            case "element":
                return "child", self._bytes(values.encode(np.array(value, graph.tensors[operator.inputs[0]].dtype)))
            case "bytes":
                return "child", self._bytes(np.frombuffer(value, np.uint8))
        return "child", self._string(self._block_names[value] if isinstance(value, Graph) else value)

    def _tensor(self, spec: TensorSpec, array: Array | None, variable: str | None = None) -> int:
        children: dict[int, int] = {
            TensorField.name: self._string(spec.name),
            TensorField.shape: self._builder.CreateNumpyVector(np.array(spec.shape, "<i4")),
        }
        if variable is not None:
            children[TensorField.variable_name] = self._string(variable)
        place: dict[int, int] = {}
        if array is not None and self._values_at is None:
            children[TensorField.data] = self._bytes(values.encode(array))
        elif array is not None and self._values_at is not None:
            offset, raw = self._values_at + -self._values_at % _ALIGNMENT, values.encode(array)
            self.trailing_values.append((offset, raw))
            self._values_at = offset + raw.size
            place = {TensorField.offset: offset, TensorField.size: raw.size}
        flags: dict[int, int] = {TensorField.variable: variable is not None}
        return self._table(children, Uint32={TensorField.type: _DTYPE_CODES[spec.dtype]}, Uint64=place, Bool=flags)

    def _shape(self, spec: TensorSpec, array: Array | None) -> int:
        children: dict[int, int] = {ShapeField.name: self._string(spec.name)}
        if array is not None:
            children[ShapeField.data] = self._bytes(np.ascontiguousarray(array).view(np.uint8))
        return self._table(children, Uint32={ShapeField.rank: spec.size})

    def _table(self, children: dict[int, int], **scalars: dict[int, int]) -> int:
        """`children` are objects already written, by slot; `scalars` are numbers, by type and then slot."""
        self._builder.StartObject(max([*children, *(slot for group in scalars.values() for slot in group), -1]) + 1)
        for slot, child in children.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, child, 0)
        for kind, group in scalars.items():
            for slot, number in group.items():
                getattr(self._builder, f"Prepend{kind}Slot")(slot, number, None)
        return int(self._builder.EndObject())

    def _bytes(self, raw: Array) -> int:
        self._builder.Prep(8, raw.size)
        return int(self._builder.CreateNumpyVector(raw))

    def _string(self, text: str) -> int:
        return int(self._builder.CreateSharedString(text))

    def _strings(self, texts: Iterable[str]) -> int:
        return self._list(list(map(self._string, texts)))

    def _list(self, children: Sequence[int]) -> int:
        self._builder.StartVector(4, len(children), 4)
        for child in reversed(children):
            self._builder.PrependUOffsetTRelative(child)
        return int(self._builder.EndVector())
