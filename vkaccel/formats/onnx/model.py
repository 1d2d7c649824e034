"""An ONNX model, which gives a Graph for a range of input shapes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, cast

import onnx
from google.protobuf.message import DecodeError

from vkaccel.errors import InputError, InvalidGraphError, TypeMismatchError, UnsupportedError
from vkaccel.files import ModelFiles, spooled
from vkaccel.formats.onnx.context import Import, NeedsValues, current_import
from vkaccel.formats.onnx.precision import always_rounded, declared_type, rounded
from vkaccel.formats.onnx.protos import Body, Parser, dtype_of, opsets_of, text
from vkaccel.formats.onnx.translation import Translation, lookup
from vkaccel.formats.onnx.trial import MADE_UP_SIZE, try_out
from vkaccel.formats.onnx.values import MAX_ELEMENTS, Value
from vkaccel.formats.onnx.wire import without_large_tensors
from vkaccel.graph.arrays import conformed
from vkaccel.graph.dtypes import STORABLE
from vkaccel.graph.ir import ANY_AXES, Graph
from vkaccel.graph.pruning import drop_dead_operators
from vkaccel.plan.evaluation import Contents
from vkaccel.plan.sizes import is_static, prefer_at_most
from vkaccel.plan.specs import Array, Shape, TensorSpec
from vkaccel.plan.symbolic import Dimension, NeedsExactSizes, Trace

Scope: TypeAlias = dict[str, Value | None]

# A later opset may change what an operator means.
NEWEST_OPSET = 29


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
        specs, given = {spec.name: spec for spec in (*self.inputs, *self.defaults)}, []
        for name, value in constants.items():
            if name not in specs:
                raise InputError(f"constant {name!r} is not an input of the graph, whose inputs are {list(specs)}")
            given.append(conformed(value, specs[name].shape, specs[name].dtype, f"constant {name!r}"))
        copies = dict(zip(constants, spooled(given, sum(array.nbytes for array in given)), strict=True))
        inputs = tuple(spec for spec in self.inputs if spec.name not in constants)
        return replace(self, inputs=inputs, body=replace(self.body, initializers={**self.body.initializers, **copies}))

    def weights(self) -> dict[str, Array]:
        """The initializers that something reads."""
        read = {*(name for node in self.body.nodes for name in node.reads), *self.body.outputs}
        return {name: values for name, values in self.body.initializers.items() if name in read}

    def static_graph(self) -> Graph | None:
        """The model's one Graph, unless a size depends on the run."""
        if any(isinstance(size, str) for spec in self.inputs for size in spec.shape):
            return None
        graph = self.graph(Trace(), [spec.shape for spec in self.inputs], {})
        return graph if graph.outputs else None

    def check(self) -> None:
        """Raises an error that every run would meet."""
        if any(spec.shape == tuple[object, ...](ANY_AXES) for spec in self.inputs):
            return  # even a rank would be a guess
        try:
            self._try_out(Trace(learns=False))
        except NeedsExactSizes:
            self._try_out(Trace(exact=True))

    def _try_out(self, trace: Trace) -> None:
        shapes = [tuple(MADE_UP_SIZE if isinstance(x, str) else x for x in spec.shape) for spec in self.inputs]
        with self._importing(trace, None) as (draft, scope):
            self._declare_inputs(draft, scope, shapes, by_name=False)
            doubtful = {spec.name for spec in self.inputs if trace.exact}
            skipped = try_out(replace(self.translation), self.body.nodes, scope, self._rounded, doubtful)
            for spec in self.outputs:
                if spec.name not in skipped:
                    _output(scope, spec)

    def with_fixed_part(self, fold: Callable[[Graph], Graph]) -> "OnnxModel":
        """With the nodes that depend on no input translated, and put through `fold`."""
        varying, fixed, rest = {spec.name for spec in self.inputs}, [], []
        for node in self.body.nodes:
            if varying.isdisjoint(node.reads):
                fixed.append(node)
            else:
                rest.append(node)
                varying.update(node.outputs)
        read = {*(name for node in rest for name in node.reads), *self.body.outputs}
        try:
            with self._importing(Trace(), {}) as (draft, scope):
                replace(self.translation).run(fixed, scope, self._rounded)
        except NeedsValues:  # only a run can say what shapes they have
            return self
        values = {name: value and replace(value, recipe=None) for name, value in scope.items() if name in read}
        kept = [value.stored for value in values.values() if value and value.stored]
        start = fold(draft.graph((), kept))
        used = {*(spec.name for spec in kept), *(name for operator in start.operators for name in operator.reads)}
        start = replace(start, constants={name: array for name, array in start.constants.items() if name in used})
        return replace(self, body=Body((), tuple(rest), self.body.outputs), start=start, values=values)

    def graph(self, trace: Trace, shapes: Sequence[Shape], contents: Contents | None) -> Graph:
        """For inputs of these shapes, and any others that the trace's guards admit.

        If a size depends on values that `contents` lacks, the Graph ends by reading them, and has no outputs.
        """
        self.translation.parser.files.check_unchanged()
        with self._importing(trace, contents) as (draft, scope):
            inputs, outputs = self._declare_inputs(draft, scope, shapes), []
            with suppress(NeedsValues):
                replace(self.translation).run(self.body.nodes, scope, self._rounded)
                for spec in self.outputs:
                    value = rounded(_output(scope, spec))
                    if spec.name not in draft.inputs:
                        draft.add_all("IDENTITY", [value.spec()], [draft.declare(value.shape, value.dtype, spec.name)])
                    outputs.append(draft.tensors[spec.name])
        return drop_dead_operators(draft.graph(inputs, outputs))

    @cached_property
    def _rounded(self) -> set[str]:
        return always_rounded(self.body.nodes, self.body.outputs)

    def _declare_inputs(
        self, draft: Import, scope: Scope, shapes: Sequence[Shape], by_name: bool = True
    ) -> list[TensorSpec]:
        inputs = []
        for spec, shape in zip(self.inputs, _symbolic_shapes(draft.trace, self.inputs, shapes, by_name), strict=True):
            inputs.append(draft.declare(shape, spec.dtype, spec.name))
            scope[spec.name] = Value.held_in(inputs[-1])
            draft.inputs.add(spec.name)
        return inputs

    @contextmanager
    def _importing(self, trace: Trace, contents: Contents | None) -> Iterator[tuple[Import, Scope]]:
        draft = Import(self.start, trace, contents)
        draft.tensors |= {spec.name: spec for spec in (*self.inputs, *self.outputs)}  # which keeps their names free
        initializers = {name: Value.of(x, name=name) for name, x in self.body.initializers.items()}
        token = current_import.set(draft)
        try:
            yield draft, {**initializers, **(self.values or {})}
        finally:
            current_import.reset(token)


def _output(scope: Scope, spec: TensorSpec) -> Value:
    if (value := lookup(scope, spec.name)) is None or declared_type(value) != spec.dtype:
        raise TypeMismatchError(
            f"output {spec.name!r} is declared {spec.dtype}, but is {value and declared_type(value)}"
        )
    return value


def _symbolic_shapes(trace: Trace, specs: Sequence[TensorSpec], shapes: Sequence[Shape], by_name: bool) -> list[Shape]:
    """With `by_name`, dimensions of one name share a Symbolic while they are equal. Files do not always mean that."""
    names = [
        [f"{spec.name}_{axis}" for axis in range(len(shape))]
        if spec.shape == tuple[object, ...](ANY_AXES)
        else spec.shape
        for spec, shape in zip(specs, shapes, strict=True)
    ]
    varying = [
        [size for name, size in zip(*pair, strict=True) if isinstance(name, str)]
        for pair in zip(names, shapes, strict=True)
    ]
    # One token or one image has better kernels and fewer copies, so its plan takes the sizes of 1 as fixed.
    is_single = any(set(sizes) == {1} for sizes in varying)
    symbols, found = dict[object, int](), []
    for number, (own_names, shape) in enumerate(zip(names, shapes, strict=True)):
        seen, symbolic = Counter[object](), []
        for axis, (name, size) in enumerate(zip(own_names, shape, strict=True)):
            seen[name] += 1  # exporters write "?" for every dimension
            key = (name, seen[name], size) if by_name else (number, axis)
            if isinstance(name, str) and size > is_single and key not in symbols:
                symbols[key] = trace.given(Dimension(number, axis), size, (1, MAX_ELEMENTS))
            symbolic.append(symbols.get(key, size))
        if not is_single and not is_static(*symbolic):
            prefer_at_most(2, math.prod(size for size in symbolic if not is_static(size)))
        found.append(tuple(symbolic))
    return found


def read_onnx(files: ModelFiles, path: Path | None) -> OnnxModel:
    try:
        return _model(onnx.ModelProto.FromString(without_large_tensors(files.main)), files, path)
    except (DecodeError, ValueError, IndexError) as error:
        raise InvalidGraphError(
            f"the ONNX file is cut short or damaged ({len(files.main):,} bytes); export or download it again"
        ) from error


def _model(proto: onnx.ModelProto, files: ModelFiles, path: Path | None) -> OnnxModel:
    opsets = opsets_of(proto.opset_import)
    if not proto.graph.output or not opsets:
        raise InvalidGraphError("the ONNX file has no outputs or no opset; export or download it again")
    if (opset := opsets.get("", 0)) > min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        behind = "vkaccel" if opset > NEWEST_OPSET else "the onnx package"
        raise UnsupportedError(f"the model has opset {opset}; upgrade {behind}, or export it with an earlier opset")
    parser = Parser(opsets, files, path)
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
