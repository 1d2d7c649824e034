"""A TOSA flatbuffer to a Graph."""

import numpy as np
from flatbuffers.number_types import BoolFlags, Int32Flags, Uint32Flags, Uint64Flags

from vkaccel.errors import InvalidGraphError, UnsupportedError
from vkaccel.formats.tosa import schema, values
from vkaccel.formats.tosa.schema import (
    BlockField,
    GraphField,
    OperatorField,
    RegionField,
    ShapeField,
    TensorField,
    VersionField,
)
from vkaccel.formats.tosa.table import DAMAGE, Table
from vkaccel.graph.dtypes import INT48, Array
from vkaccel.graph.ir import Graph, Operator, TensorSpec
from vkaccel.graph.validate import check_tensor


def read_tosa(data: bytes) -> Graph:
    try:
        return _Reader(data).graph()
    except DAMAGE as error:
        raise InvalidGraphError(
            f"the TOSA file is cut short or damaged ({len(data):,} bytes); export or download it again"
        ) from error


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._root = Table(data)
        version = self._root.table(GraphField.version)
        if version is None:
            raise InvalidGraphError("the TOSA file has no version; export it again")
        major, minor = (version.scalar(field, Int32Flags, -1) for field in (VersionField.major, VersionField.minor))
        self._version = f"{major}.{minor}"
        if major != 1:
            raise UnsupportedError(f"the file is TOSA {self._version}; export it as TOSA 1.0")

    def graph(self) -> Graph:
        regions = self._root.tables(GraphField.regions)
        blocks = [block for region in regions for block in region.tables(RegionField.blocks)]
        if not blocks:
            raise InvalidGraphError("the TOSA file holds no graph; export it again")
        main = next((block for block in blocks if block.string(BlockField.name) == "main"), blocks[0])
        return self._block(main)

    def _block(self, block: Table) -> Graph:
        declared = [self._tensor(table) for table in block.tables(BlockField.tensors)]
        declared += [self._shape(table) for table in block.tables(BlockField.shapes)]
        tensors: dict[str, TensorSpec] = {}
        for spec, _ in declared:
            if tensors.setdefault(spec.name, spec) is not spec:
                raise InvalidGraphError(f"two tensors are named {spec.name!r}")

        def specs(names: tuple[str, ...], user: object) -> tuple[TensorSpec, ...]:
            for name in names:
                if name not in tensors:
                    raise InvalidGraphError(f"{user} uses tensor {name!r}, which is not declared")
            return tuple(tensors[name] for name in names)

        raw_values = {spec.name: raw for spec, raw in declared}
        inputs = specs(block.strings(BlockField.inputs), "the graph")
        input_names = {spec.name for spec in inputs}
        operators, constants = [], {}
        for operator in map(self._operator, block.tables(BlockField.operators)):
            specs(operator.inputs + operator.outputs, operator)
            if operator.kind not in ("CONST", "CONST_SHAPE"):
                operators.append(operator)
                continue
            if operator.inputs or len(operator.outputs) != 1:
                raise InvalidGraphError(f"{operator}: takes no operands and gives one result")
            (name,) = operator.outputs
            if name in constants:
                raise InvalidGraphError(f"tensor {name!r} is given a value twice")
            # A CONST that is also an input has its values supplied later, through `constants=`.
            if name not in input_names:
                constants[name] = _decoded(tensors[name], raw_values[name])
        outputs = specs(tuple(dict.fromkeys(block.strings(BlockField.outputs))), "the graph")
        return Graph(tensors, constants, tuple(operators), inputs, outputs)

    def _operator(self, table: Table) -> Operator:
        code, outputs = table.scalar(OperatorField.op, Uint32Flags), table.strings(OperatorField.outputs)
        if code not in schema.OPERATORS:
            raise self._unknown(f"operator number {code}, which gives {list(outputs)},", defined=code != 0)
        return Operator(schema.OPERATORS[code], table.strings(OperatorField.inputs), outputs)

    def _tensor(self, table: Table) -> tuple[TensorSpec, Array]:
        name, code = table.string(TensorField.name), table.scalar(TensorField.type, Uint32Flags)
        if code not in schema.DTYPES:
            raise self._unknown(f"type {schema.LATER_DTYPES.get(code, code)} of tensor {name!r}", defined=code != 0)
        if table.scalar(TensorField.is_unranked, BoolFlags):
            raise UnsupportedError(f"tensor {name!r} has no fixed rank; export the model with static shapes")
        spec = TensorSpec(name, tuple(table.vector(TensorField.shape, "<i4").tolist()), schema.DTYPES[code])
        # Files over 2 GiB keep values after the flatbuffer.
        offset, size = (table.scalar(field, Uint64Flags) for field in (TensorField.offset, TensorField.size))
        if offset > 1 and offset + size > len(self._data):
            raise ValueError("a tensor's values lie past the end of the file")
        return spec, np.frombuffer(self._data, "u1", size, offset) if offset > 1 else table.vector(
            TensorField.data, "u1"
        )

    def _shape(self, table: Table) -> tuple[TensorSpec, Array]:
        rank = table.scalar(ShapeField.rank, Uint32Flags)
        return TensorSpec(table.string(ShapeField.name), (max(rank, 1),), INT48), np.pad(
            table.vector(ShapeField.data, "u1"), (0, 8)
        )

    def _unknown(self, what: str, defined: bool) -> InvalidGraphError | UnsupportedError:
        if defined and self._version != "1.0":
            return UnsupportedError(f"{what} belongs to TOSA {self._version}; export the model as TOSA 1.0")
        return InvalidGraphError(f"{what} is unknown to TOSA {self._version}; export the model again")


def _decoded(spec: TensorSpec, raw: Array) -> Array:
    check_tensor(spec)
    needed = values.encoded_size(spec.shape, spec.dtype)
    if raw.size < needed:
        raise InvalidGraphError(f"CONST {spec} needs {needed:,} bytes of values, but the file holds {raw.size:,}")
    return values.decode(raw, spec.shape, spec.dtype)
