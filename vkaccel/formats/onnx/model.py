"""An ONNX model, which gives a Graph for each set of input shapes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import onnx
from google.protobuf.message import DecodeError

from vkaccel.errors import InputError, InvalidGraphError, UnsupportedError
from vkaccel.formats.onnx.precision import always_rounded, rounded
from vkaccel.formats.onnx.protos import Body, Parser, dtype_of, opsets_of, text
from vkaccel.formats.onnx.translation import Translation, lookup
from vkaccel.formats.onnx.values import Value, current_draft
from vkaccel.graph.arrays import conformed
from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import STORABLE, Array, Shape
from vkaccel.graph.ir import ANY_AXES, Graph, TensorSpec
from vkaccel.passes.folding import Evaluator, fold_constants
from vkaccel.passes.simplify import drop_dead_operators

# A later opset may change what an operator means.
NEWEST_OPSET = 29
# An input with more elements is data, and is never read for a shape.
_MOST_SETTINGS = 64


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """Its specs have the name of each symbolic dimension in place of a size."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    body: Body
    translation: Translation
    defaults: tuple[TensorSpec, ...]  # the inputs that have initializers, and so count as constants
    # The part that depends on no input, once it has been translated.
    start: Graph | None = None
    values: Mapping[str, Value | None] | None = None

    def frozen(self, constants: Mapping[str, Any]) -> "OnnxModel":
        specs, arrays = {spec.name: spec for spec in (*self.inputs, *self.defaults)}, dict(self.body.initializers)
        for name, value in constants.items():
            if name not in specs:
                raise InputError(f"constant {name!r} is not an input of the graph, whose inputs are {list(specs)}")
            arrays[name] = conformed(value, specs[name].shape, specs[name].dtype, f"constant {name!r}").copy()
        inputs = tuple(spec for spec in self.inputs if spec.name not in constants)
        return replace(self, inputs=inputs, body=replace(self.body, initializers=arrays))

    def with_constants_folded(self, evaluate: Evaluator) -> "OnnxModel":
        """Translates and folds, once for all shapes, the nodes that depend on no input."""
        varying, fixed, rest = {spec.name for spec in self.inputs}, [], []
        for node in self.body.nodes:
            if varying.isdisjoint(node.reads):
                fixed.append(node)
            else:
                rest.append(node)
                varying.update(node.outputs)
        read = {*(name for node in rest for name in node.reads), *self.body.outputs}
        with self._drafting() as (draft, scope):
            replace(self.translation).run(fixed, scope, always_rounded(self.body.nodes, self.body.outputs))
        values = {name: value for name, value in scope.items() if name in read}
        kept = [value.stored for value in values.values() if value and value.stored]
        start = drop_dead_operators(fold_constants(drop_dead_operators(draft.graph((), kept)), evaluate))
        used = {*(spec.name for spec in kept), *(name for operator in start.operators for name in operator.reads)}
        start = replace(start, constants={name: array for name, array in start.constants.items() if name in used})
        return replace(self, body=Body((), tuple(rest), self.body.outputs), start=start, values=values)

    def graph(self, shapes: Sequence[Shape], known: Mapping[str, Array]) -> Graph:
        """For inputs of these shapes. Raises NeedsValues if it must know the values of more inputs."""
        with self._drafting() as (draft, scope):
            inputs = [draft.declare(shape, x.dtype, x.name) for x, shape in zip(self.inputs, shapes, strict=True)]
            for spec in inputs:
                origins = frozenset([spec]) if spec.size <= _MOST_SETTINGS else None
                scope[spec.name] = Value.of(known[spec.name]) if spec.name in known else Value.held_in(spec, origins)
            replace(self.translation).run(self.body.nodes, scope, always_rounded(self.body.nodes, self.body.outputs))
            outputs = []
            for name, _, dtype in self.outputs:
                if (value := lookup(scope, name)) is None or (value := rounded(value)).dtype != dtype:
                    raise InvalidGraphError(f"output {name!r} is declared {dtype}, but is {value and value.dtype}")
                passed_on = any(spec.name == name for spec in inputs)
                outputs.append(
                    draft.tensors[name] if passed_on else draft.apply("IDENTITY", value.spec(), names=[name])
                )
        return drop_dead_operators(draft.graph(inputs, outputs))

    @contextmanager
    def _drafting(self) -> Iterator[tuple[Draft, dict[str, Value | None]]]:
        draft = Draft(self.start)
        draft.operators += self.start.operators if self.start else ()
        draft.tensors |= {spec.name: spec for spec in (*self.inputs, *self.outputs)}  # which keeps their names free
        token = current_draft.set(draft)
        try:
            yield draft, {**{name: Value.of(x) for name, x in self.body.initializers.items()}, **(self.values or {})}
        finally:
            current_draft.reset(token)


def read_onnx(data: bytes, path: Path | None) -> OnnxModel:
    try:
        return _model(onnx.ModelProto.FromString(data), path)
    except (DecodeError, ValueError) as error:
        raise InvalidGraphError(
            f"the ONNX file is cut short or damaged ({len(data):,} bytes); export or download it again"
        ) from error


def _model(proto: onnx.ModelProto, path: Path | None) -> OnnxModel:
    opsets = opsets_of(proto.opset_import)
    if not proto.graph.output or not opsets:
        raise InvalidGraphError("the ONNX file has no outputs or no opset; export or download it again")
    if (opset := opsets.get("", 0)) > min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        behind = "vkaccel" if opset > NEWEST_OPSET else "the onnx package"
        raise UnsupportedError(f"the model has opset {opset}; upgrade {behind}, or export it with an earlier opset")
    parser = Parser(opsets, path)
    functions = {(f.domain, f.name): onnx.FunctionProto.FromString(f.SerializeToString()) for f in proto.functions}
    if len(functions) < len(proto.functions):
        raise UnsupportedError("the model has overloaded functions; write them out with onnx.inliner")
    body, translation = parser.graph(proto.graph), Translation(parser, functions)
    if missing := translation.missing(body.nodes):
        listed = (f"{name} ({count} times)" if count > 1 else name for name, count in sorted(missing.items()))
        raise UnsupportedError(f"this version cannot run {', '.join(listed)}; docs/onnx.md lists what it can")
    inputs = tuple(_declared(value) for value in proto.graph.input if value.name not in body.initializers)
    defaults = tuple(TensorSpec(name, x.shape, x.dtype) for name, x in body.initializers.items() if name in body.inputs)
    return OnnxModel(inputs, tuple(dict.fromkeys(map(_declared, proto.graph.output))), body, translation, defaults)


def _declared(value: onnx.ValueInfoProto) -> TensorSpec:
    name, kind, tensor = text(value.name), value.type.WhichOneof("value"), value.type.tensor_type
    if kind is None or not name:
        raise InvalidGraphError(f"{name!r}, an input or an output of the model, has no type or no name")
    if kind != "tensor_type":
        raise UnsupportedError(f"{name!r} has {kind.replace('_', ' ')}, and only tensors can go in and out")
    if (dtype := dtype_of(tensor.elem_type)) not in STORABLE:
        raise UnsupportedError(
            f"{name!r} is {dtype}, which the device cannot hold" + "; use float32" * (dtype.kind == "f")
        )
    sizes = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or f"{name}_{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return TensorSpec(name, cast(Shape, tuple(sizes) if tensor.HasField("shape") else ANY_AXES), dtype)
