"""A Program whose inputs may change shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from vkaccel import passes
from vkaccel.errors import InputError, InvalidGraphError
from vkaccel.graph.arrays import conformed, fits
from vkaccel.graph.dtypes import Array, Shape
from vkaccel.graph.ir import NeedsValues, TensorSpec
from vkaccel.lowering import lower
from vkaccel.lowering.planner import Family
from vkaccel.native.pipelines import Progress
from vkaccel.runtime.device import Device
from vkaccel.runtime.job import Job
from vkaccel.runtime.program import Program, check_names
from vkaccel.runtime.recent import Recent, program_cache
from vkaccel.runtime.tensor import Tensor

if TYPE_CHECKING:
    from vkaccel.formats.onnx.model import OnnxModel


@dataclass
class _Plans:
    model: "OnnxModel"
    programs: Recent[Program] = field(default_factory=program_cache)
    family: Family = field(default_factory=Family)
    settings: frozenset[str] = frozenset()  # the inputs whose values a plan depends on, as far as is known


class FlexibleProgram(Program):
    """It makes an ordinary Program for each set of shapes that it meets, and keeps the latest."""

    def __init__(
        self, device: Device, model: "OnnxModel", strict: bool, optimize: bool, progress: Progress | None
    ) -> None:
        self._state: Any = _Plans(model)
        self.device, self.inputs, self.outputs = device, model.inputs, model.outputs
        self._strict, self._optimize, self._progress = strict, optimize, progress
        device._adopt(self)

    def output_specs(self, inputs: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
        return self._specialized(inputs)[0].outputs

    @property
    def working_bytes(self) -> int:
        return 0 if self._state is None else int(self._state.programs.weight())

    def variables(self) -> dict[str, Array]:
        self._open_state()
        return {}

    def reset_variables(self) -> None:
        self._open_state()

    def submit(self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None) -> Job:
        program, values = self._specialized({} if inputs is None else inputs)
        return program.submit(values, out)

    def _specialized(self, inputs: Mapping[str, Any]) -> tuple[Program, dict[str, Array | Tensor]]:
        plans: Any = self._open_state()
        check_names(self.inputs, inputs)
        values = {spec.name: _checked(inputs[spec.name], spec) for spec in self.inputs}
        shapes = tuple(value.shape for value in values.values())
        while True:
            known = {name: np.array(values[name]) for name in sorted(plans.settings)}
            key = shapes, *((name, array.tobytes()) for name, array in known.items())
            try:
                return plans.programs.get(key, lambda known=known: self._planned(plans, shapes, known)), values
            except NeedsValues as need:
                plans.settings |= need.names

    def _planned(self, plans: _Plans, shapes: tuple[Shape, ...], known: Mapping[str, Array]) -> Program:
        try:
            graph = plans.model.graph(shapes, known)
        except InvalidGraphError as error:
            listed = ", ".join(f"{spec.name!r} {list(shape)}" for spec, shape in zip(self.inputs, shapes, strict=True))
            raise InputError(f"the model cannot take {listed}: {error}") from error
        graph = passes.optimize(graph, None, self._strict) if self._optimize else graph
        return Program(self.device, lower(graph, self.device.limits, self._strict, plans.family), self._progress)


def _checked(value: Any, spec: TensorSpec) -> Array | Tensor:
    if not isinstance(value, Tensor):
        return conformed(value, spec.shape, spec.dtype, f"input {spec.name!r}")
    if value.dtype != spec.dtype or not fits(value.shape, spec.shape):
        raise InputError(f"input {spec} was given {value}; a Tensor is bound as it is, so it must match")
    return value
