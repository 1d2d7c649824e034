"""A TOSA flatbuffer to a Graph."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flatbuffers.number_types import BoolFlags, Int32Flags, Uint8Flags, Uint32Flags, Uint64Flags

from vkaccel.errors import InvalidGraphError, UnsupportedError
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
from vkaccel.formats.tosa.table import DAMAGE, Allowance, Table
from vkaccel.graph.dtypes import INT48
from vkaccel.graph.ir import Graph, Operator, unused_name
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import ATTRIBUTE_KINDS, CHOICES
from vkaccel.graph.validate import check_nesting, check_operator_count, check_tensor
from vkaccel.plan.specs import Array, TensorSpec


def read_tosa(data: memoryview) -> Graph:
    try:
        file = _File(data)
        return _Block(file, file.main, ChainMap(), 0).graph()
    except DAMAGE as error:
        raise InvalidGraphError(
            f"the TOSA file is cut short or damaged ({len(data):,} bytes); export or download it again"
        ) from error


class _Declared(NamedTuple):
    spec: TensorSpec
    raw: Array
    is_shape: bool = False
    variable: str | None = None

    def values(self) -> Array:
        spec, raw = self.spec, self.raw
        if not self.is_shape:
            check_tensor(spec)
        needed = spec.nbytes if self.is_shape else values.encoded_size(spec.shape, spec.dtype)
        if raw.size < needed:
            raise InvalidGraphError(f"CONST {spec} needs {needed:,} bytes of values, but the file holds {raw.size:,}")
        return raw[:needed].view(INT48) if self.is_shape else values.decode(raw, spec.shape, spec.dtype)


class _File:
    def __init__(self, data: memoryview) -> None:
        self._data, self._allowance, self.operators = data, Allowance(data), 0
        root = Table(data, self._allowance)
        version = root.table(GraphField.version)
        if version is None:
            raise InvalidGraphError("the TOSA file has no version; export it again")
        major, minor = (version.scalar(field, Int32Flags, -1) for field in (VersionField.major, VersionField.minor))
        self._version = f"{major}.{minor}"
        if major != 1:
            raise UnsupportedError(f"the file is TOSA {self._version}; export it as TOSA 1.0")
        # Some writers name a subgraph by its block, and others by its region.
        self.blocks: dict[str, Table] = {}
        for region in root.tables(GraphField.regions):
            for block in region.tables(RegionField.blocks):
                self.blocks[block.string(BlockField.name)] = block
                self.blocks.setdefault(region.string(RegionField.name), block)
        if not self.blocks:
            raise InvalidGraphError("the TOSA file holds no graph; export it again")
        self.main = self.blocks.get("main") or next(iter(self.blocks.values()))
        self.variables: dict[str, Array] = {}

    def tensor(self, table: Table) -> _Declared:
        name, code = table.string(TensorField.name), table.scalar(TensorField.type, Uint32Flags)
        if code not in schema.DTYPES and code != schema.SHAPE_DTYPE:
            raise self.unknown(f"type {schema.LATER_DTYPES.get(code, code)} of tensor {name!r}", defined=code != 0)
        if table.scalar(TensorField.is_unranked, BoolFlags):
            raise UnsupportedError(f"tensor {name!r} has no fixed rank; export the model with static shapes")
        spec = TensorSpec(name, tuple(table.vector(TensorField.shape, "<i4").tolist()), schema.DTYPES.get(code, INT48))
        # Files over 2 GiB keep values after the flatbuffer.
        offset, size = (table.scalar(field, Uint64Flags) for field in (TensorField.offset, TensorField.size))
        if offset > 1 and offset + size > len(self._data):
            raise ValueError("a tensor's values lie past the end of the file")
        self._allowance.spend(size * (offset > 1))
        raw = np.frombuffer(self._data, "u1", size, offset) if offset > 1 else table.vector(TensorField.data, "u1")
        if not table.scalar(TensorField.variable, BoolFlags):
            return _Declared(spec, raw, is_shape=code == schema.SHAPE_DTYPE)
        variable = table.string(TensorField.variable_name) or name
        check_tensor(spec)
        if variable not in self.variables:
            zeros = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)  # they take no memory yet
            self.variables[variable] = _Declared(spec, raw).values() if raw.size else zeros
        return _Declared(spec, raw, variable=variable)

    def unknown(self, what: str, defined: bool) -> InvalidGraphError | UnsupportedError:
        if defined and self._version != "1.0":
            return UnsupportedError(f"{what} belongs to TOSA {self._version}; export the model as TOSA 1.0")
        return InvalidGraphError(f"{what} is unknown to TOSA {self._version}; export the model again")


class _Block:
    def __init__(self, file: _File, table: Table, outer: ChainMap[str, _Declared], depth: int) -> None:
        check_nesting(depth)
        file.operators += table.count(BlockField.operators)
        check_operator_count(file.operators)
        self._file, self._table, self._outer, self._depth = file, table, outer, depth
        self._scope = outer.new_child()
        self._own = self._scope.maps[0]
        for declared in (
            *map(file.tensor, table.tables(BlockField.tensors)),
            *map(_shape, table.tables(BlockField.shapes)),
        ):
            if self._own.setdefault(declared.spec.name, declared) is not declared:
                raise InvalidGraphError(f"two tensors are named {declared.spec.name!r}")

    def graph(self) -> Graph:
        inputs = tuple(self._find(name, "the graph").spec for name in self._table.strings(BlockField.inputs))
        given = {spec.name for spec in inputs}
        operators: list[Operator] = []
        constants: dict[str, Array] = {}
        for operator in map(self._operator, self._table.tables(BlockField.operators)):
            if operator.kind in ("CONST", "CONST_SHAPE"):
                name = self._constant(operator, constants)
                # A CONST that is also an input has its values supplied later, through `constants=`.
                if name not in given:
                    constants[name] = self._scope[name].values()
            elif operator.kind != "VARIABLE":  # which only declares
                operators += self._with_variables_apart(operator)
        outputs = tuple(self._find(name, "the graph").spec for name in self._table.strings(BlockField.outputs))
        for spec in dict.fromkeys(outputs):
            if variable := self._scope[spec.name].variable:
                operators.append(Operator("VARIABLE_READ", (), (spec.name,), {"name": variable}))

        written = [name for operator in operators for name in operator.outputs]
        needed = [*(name for operator in operators for name in operator.reads), *(spec.name for spec in outputs)]
        given.update(written, constants)
        captures = tuple(dict.fromkeys(name for name in needed if name not in given and name in self._outer))
        tensors = {name: self._scope[name].spec for name in (*self._own, *given, *needed)}
        tensors |= {name: self._outer[name].spec for name in captures}
        return Graph(tensors, constants, tuple(operators), inputs, outputs, self._file.variables, captures)

    def _find(self, name: str, user: object) -> _Declared:
        if name not in self._scope:
            raise InvalidGraphError(f"{user} uses tensor {name!r}, which is not declared")
        return self._scope[name]

    def _constant(self, operator: Operator, earlier: Mapping[str, Array]) -> str:
        if operator.inputs or len(operator.outputs) != 1:
            raise InvalidGraphError(f"{operator}: takes no operands and gives one result")
        if operator.outputs[0] in earlier:
            raise InvalidGraphError(f"tensor {operator.outputs[0]!r} is given a value twice")
        return operator.outputs[0]

    def _with_variables_apart(self, operator: Operator) -> Iterator[Operator]:
        """In a file any operator may use a variable's tensor. In a Graph only VARIABLE_READ and VARIABLE_WRITE do."""

        def stand_in(name: str) -> str:
            if self._scope[name].variable is None:
                return name
            spec = self._scope[name].spec._replace(name=unused_name(name, self._scope, len(self._own)))
            self._own[spec.name] = _Declared(spec, np.empty(0))
            return spec.name

        inputs, outputs = (tuple(map(stand_in, names)) for names in (operator.inputs, operator.outputs))
        if operator.kind.startswith("VARIABLE"):
            if (inputs, outputs) == (operator.inputs, operator.outputs):
                raise InvalidGraphError(f"{operator}: none of its tensors is a variable")
            operator = replace(operator, kind="IDENTITY")
        for old, new in zip(operator.inputs, inputs, strict=True):
            if new != old:
                yield Operator("VARIABLE_READ", (), (new,), {"name": self._scope[old].variable})
        yield replace(operator, inputs=inputs, outputs=outputs)
        for old, new in zip(operator.outputs, outputs, strict=True):
            if new != old:
                yield Operator("VARIABLE_WRITE", (new,), (), {"name": self._scope[old].variable})

    def _operator(self, table: Table) -> Operator:
        code, outputs = table.scalar(OperatorField.op, Uint32Flags), table.strings(OperatorField.outputs)
        if code not in schema.OPERATORS:
            raise self._file.unknown(f"operator number {code}, which gives {list(outputs)},", defined=code != 0)
        operator = Operator(schema.OPERATORS[code], table.strings(OperatorField.inputs), outputs)
        declared = [self._find(name, operator) for name in (*operator.inputs, *outputs)]
        if operator.kind in RULES:
            roles = RULES[operator.kind].roles_for(len(operator.inputs)) or []
            for role, operand in zip(roles, declared, strict=False):
                if operand.is_shape != (role.type == "shape"):
                    wanted = "a tensor" if operand.is_shape else "a shape"
                    raise InvalidGraphError(f"{operator}: {role.name} ({operand.spec.name!r}) must be {wanted}")

        own_kind = table.scalar(OperatorField.attribute_type, Uint8Flags) == code
        fields, names = (
            table.table(OperatorField.attribute) if own_kind else None,
            schema.attribute_fields(operator.kind),
        )
        if fields is None:
            if names:
                raise InvalidGraphError(f"{operator}: its attributes ({', '.join(names)}) are missing")
            return operator
        if operator.kind == "CAST" and fields.scalar(0, BoolFlags):
            raise self._file.unknown(f"input_unsigned on {operator}", defined=True)
        attributes = {name: self._attribute(operator, fields, slot, name) for slot, name in enumerate(names)}
        return custom.unwrapped(replace(operator, attributes=attributes))

    def _attribute(self, operator: Operator, fields: Table, slot: int, name: str) -> Any:
        match ATTRIBUTE_KINDS[name]:
            case "integer":
                return fields.scalar(slot, Int32Flags)
            case "integers":
                return tuple(fields.vector(slot, "<i4").tolist())
            case "flag":
                return bool(fields.scalar(slot, BoolFlags))
            case "text":
                return fields.string(slot)
            case "bytes":
                return fields.vector(slot, "u1").tobytes()
            case "element":
                if not operator.inputs:
                    return 0  # validation reports the missing operand
                dtype = self._scope[operator.inputs[0]].spec.dtype
                return _Declared(TensorSpec(name, (), dtype), fields.vector(slot, "u1")).values().item()
            case "graph":
                if (block := fields.string(slot)) not in self._file.blocks:
                    raise InvalidGraphError(f"{operator}: its {name}, {block!r}, is not in the file")
                return _Block(self._file, self._file.blocks[block], self._scope, self._depth + 1).graph()
        known: Mapping[int, object] = dict(enumerate(CHOICES[name], start=1)) if name in CHOICES else schema.DTYPES
        # Writers leave nan_mode unset where it cannot matter.
        code = fields.scalar(slot, Uint32Flags) or int(name == "nan_mode")
        if code not in known:
            raise self._file.unknown(f"{name} number {code} of {operator}", defined=code != 0)
        return known[code]


def _shape(table: Table) -> _Declared:
    spec = TensorSpec(table.string(ShapeField.name), (table.scalar(ShapeField.rank, Uint32Flags),), INT48)
    return _Declared(spec, table.vector(ShapeField.data, "u1"), is_shape=True)
