"""Checks the arguments of a run against what its Program takes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkaccel.errors import InputError
from vkaccel.graph.arrays import converted, fits, wrong_shape
from vkaccel.native.context import Context
from vkaccel.native.memory import Buffer
from vkaccel.plan.evaluation import elements_of
from vkaccel.plan.specs import Array, Shape, TensorSpec
from vkaccel.runtime.tensor import Tensor


class Arguments(NamedTuple):
    given: Mapping[str, Any]
    specs: Sequence[TensorSpec]
    values: list[Array | Buffer]
    shapes: tuple[Shape, ...]
    targets: dict[str, tuple[Tensor, Buffer]]

    def check_shapes(self) -> None:
        for spec, shape in zip(self.specs, self.shapes, strict=True):
            if not fits(shape, spec.shape):
                given = self.given[spec.name]
                is_tensor = isinstance(given, Tensor)
                raise (
                    mismatch("input", spec, given)
                    if is_tensor
                    else wrong_shape(f"input {spec.name!r}", shape, spec.shape)
                )


class InputContents(dict[Hashable, Sequence[int]]):
    """The elements of the inputs that sizes depend on. It reads each when it is first asked for it."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments

    def __missing__(self, name: Hashable) -> Sequence[int]:
        for spec, value in zip(self._arguments.specs, self._arguments.values, strict=True):
            if spec.name == name:
                array = self._arguments.given[spec.name].numpy() if isinstance(value, Buffer) else value
                return self.setdefault(name, elements_of(array))
        raise KeyError(name)


class Signature:
    def __init__(self, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...], context: Context) -> None:
        self.inputs, self._names, self._context = inputs, {spec.name for spec in inputs}, context
        self._outputs = {spec.name: spec for spec in outputs}

    def arguments(self, inputs: Mapping[str, Any] | None, out: Mapping[str, Tensor] | None) -> Arguments:
        inputs = {} if inputs is None else inputs
        if type(inputs) is not dict or inputs.keys() != self._names:
            check_names(self.inputs, inputs)
        values: list[Array | Buffer] = []
        shapes = []
        for spec in self.inputs:
            value = inputs[spec.name]
            if isinstance(value, Tensor):
                values.append(self._buffer(value, spec, "input"))
            else:
                if type(value) is not np.ndarray or value.dtype != spec.dtype:
                    value = converted(value, spec.dtype, f"input {spec.name!r}")
                values.append(value)
            shapes.append(value.shape)
        return Arguments(inputs, self.inputs, values, tuple(shapes), {} if out is None else self._targets(out, values))

    def _targets(self, out: Mapping[str, Tensor], inputs: list[Array | Buffer]) -> dict[str, tuple[Tensor, Buffer]]:
        if not isinstance(out, Mapping):
            raise InputError(f"out is a dict of output names to Tensors, not {type(out).__name__}")
        targets, taken = {}, set(map(id, inputs))
        for name, tensor in out.items():
            if name not in self._outputs:
                raise InputError(f"there is no output {name!r}; the outputs are {list(self._outputs)}")
            if not isinstance(tensor, Tensor):
                raise InputError(f"out[{name!r}] is {type(tensor).__name__}; pass a Tensor from device.empty()")
            buffer = self._buffer(tensor, self._outputs[name], "output")
            if id(buffer) in taken:
                raise InputError(f"the Tensor for output {name!r} is also an input or another output; give it its own")
            taken.add(id(buffer))
            targets[name] = tensor, buffer
        return targets

    def _buffer(self, tensor: Tensor, spec: TensorSpec, role: str) -> Buffer:
        if (buffer := tensor._state) is None:
            raise InputError(f"the Tensor for {role} {spec.name!r} is closed; make a new one")
        if buffer.block.context is not self._context:
            raise InputError(
                f"the Tensor for {role} {spec.name!r} belongs to another Device; make it on program.device"
            )
        if tensor.dtype != spec.dtype:
            raise mismatch(role, spec, tensor)
        return buffer


def mismatch(role: str, spec: TensorSpec, tensor: Tensor) -> InputError:
    return InputError(f"{role} {spec} was given {tensor}; a Tensor is bound as it is, so it must match")


def check_names(specs: tuple[TensorSpec, ...], inputs: Mapping[str, Any]) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs are a dict by name, not {type(inputs).__name__}; the program takes {listed(specs)}")
    names = {spec.name for spec in specs}
    problems = [f"there is no input {name!r}" for name in inputs if name not in names]
    problems += [f"input {spec.name!r} is missing" for spec in specs if spec.name not in inputs]
    if problems:
        raise InputError(f"{', '.join(problems)}; the program takes {listed(specs)}")


def listed(specs: tuple[TensorSpec, ...]) -> str:
    return ", ".join(map(str, specs)) or "nothing"
