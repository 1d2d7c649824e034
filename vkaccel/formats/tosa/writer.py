"""A Graph to a TOSA 1.0 flatbuffer."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO

import flatbuffers
import numpy as np

from vkaccel.formats.tosa import schema, values
from vkaccel.formats.tosa.schema import BlockField, GraphField, OperatorField, RegionField, TensorField, VersionField
from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import Graph, Operator, TensorSpec

# A flatbuffer holds 2 GiB at most. Past this many bytes, values go after it, where the schema can point to them.
MAX_INLINE_BYTES = 2**31 - 2**27
_ALIGNMENT = 16

_DTYPE_CODES = {dtype: code for code, dtype in schema.DTYPES.items()}
_OPERATOR_CODES = {kind: code for code, kind in schema.OPERATORS.items()}


def write_tosa(graph: Graph, file: BinaryIO) -> None:
    encoded = {name: values.encode(array) for name, array in graph.constants.items()}
    if sum(raw.size for raw in encoded.values()) <= MAX_INLINE_BYTES:
        file.write(_Writer(encoded).file(graph))
        return
    # The flatbuffer's size does not depend on the offsets in it, so a first pass finds where the values start.
    at = len(_Writer(encoded, dict.fromkeys(encoded, _ALIGNMENT)).file(graph))
    offsets = {}
    for name, raw in encoded.items():
        offsets[name] = at + -at % _ALIGNMENT
        at = offsets[name] + raw.size
    file.write(_Writer(encoded, offsets).file(graph))
    for name, raw in encoded.items():
        file.seek(offsets[name])
        file.write(raw.data)


class _Writer:
    def __init__(self, encoded: dict[str, Array], offsets: dict[str, int] | None = None) -> None:
        self._encoded, self._offsets = encoded, offsets
        self._builder = flatbuffers.Builder()

    def file(self, graph: Graph) -> bytearray:
        name = self._builder.CreateString("main")
        region = self._table({RegionField.name: name, RegionField.blocks: self._list([self._block(graph, name)])})
        numbers: dict[int, int] = {VersionField.major: 1, VersionField.minor: 0, VersionField.patch: 0}
        version = self._table({}, Int32=numbers, Bool={VersionField.draft: False})
        root = self._table({GraphField.version: version, GraphField.regions: self._list([region])})
        self._builder.Finish(root, schema.IDENTIFIER)
        return bytearray(self._builder.Output())

    def _block(self, graph: Graph, name: int) -> int:
        operators = [*(Operator("CONST", (), (constant,)) for constant in graph.constants), *graph.operators]
        return self._table(
            {
                BlockField.name: name,
                BlockField.operators: self._list([self._operator(operator) for operator in operators]),
                BlockField.tensors: self._list([self._tensor(spec) for spec in graph.tensors.values()]),
                BlockField.inputs: self._strings(spec.name for spec in graph.inputs),
                BlockField.outputs: self._strings(spec.name for spec in graph.outputs),
                BlockField.shapes: self._list([]),
            }
        )

    def _operator(self, operator: Operator) -> int:
        code = _OPERATOR_CODES[operator.kind]
        children: dict[int, int] = {
            OperatorField.attribute: self._table({}),
            OperatorField.inputs: self._strings(operator.inputs),
            OperatorField.outputs: self._strings(operator.outputs),
        }
        return self._table(children, Uint32={OperatorField.op: code}, Uint8={OperatorField.attribute_type: code})

    def _tensor(self, spec: TensorSpec) -> int:
        children: dict[int, int] = {
            TensorField.name: self._builder.CreateSharedString(spec.name),
            TensorField.shape: self._builder.CreateNumpyVector(np.array(spec.shape, "<i4")),
        }
        place: dict[int, int] = {}
        if (raw := self._encoded.get(spec.name)) is not None:
            if self._offsets is None:
                self._builder.Prep(8, raw.size)
                children[TensorField.data] = self._builder.CreateNumpyVector(raw)
            else:
                place = {TensorField.offset: self._offsets[spec.name], TensorField.size: raw.size}
        return self._table(children, Uint32={TensorField.type: _DTYPE_CODES[spec.dtype]}, Uint64=place)

    def _table(self, children: dict[int, int], **scalars: dict[int, int]) -> int:
        """`children` are objects already written, by slot; `scalars` are numbers, by type and then slot."""
        self._builder.StartObject(max([*children, *(slot for group in scalars.values() for slot in group), -1]) + 1)
        for slot, child in children.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, child, 0)
        for kind, group in scalars.items():
            for slot, number in group.items():
                getattr(self._builder, f"Prepend{kind}Slot")(slot, number, None)
        return int(self._builder.EndObject())

    def _strings(self, texts: Iterable[str]) -> int:
        return self._list([self._builder.CreateSharedString(text) for text in texts])

    def _list(self, children: Sequence[int]) -> int:
        self._builder.StartVector(4, len(children), 4)
        for child in reversed(children):
            self._builder.PrependUOffsetTRelative(child)
        return int(self._builder.EndVector())
