"""vkaccel behind ONNX's standard back-end interface, for `onnx.backend.test` and other programs that expect it."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend import base

import vkaccel


class BackendRep(base.BackendRep):
    def __init__(self, program: vkaccel.Program) -> None:
        self.program = program

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or a list in the model's order, or the only one."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self.program.inputs):
                raise vkaccel.InputError(f"the model takes {len(self.program.inputs)} inputs, not {len(listed)}")
            inputs = {spec.name: value for spec, value in zip(self.program.inputs, listed, strict=True)}
        outputs = self.program.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """`options` are those of `vkaccel.load`, with `selector` in place of its `device`."""
        known = {name: options[name] for name in ("constants", "strict", "optimize") if name in options}
        return BackendRep(vkaccel.load(model.SerializeToString(), device=options.get("selector"), **known))

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """ONNX knows only CPU and CUDA. Arrays come from the CPU, whichever device works on them."""
        return device.startswith("CPU")


prepare, run_model, supports_device = Backend.prepare, Backend.run_model, Backend.supports_device
