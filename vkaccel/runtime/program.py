"""A graph that is ready to run on a device."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from vkaccel.errors import InputError
from vkaccel.graph.arrays import conformed
from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.lowering.plan import Plan
from vkaccel.native.backend import Backend
from vkaccel.native.memory import Buffer
from vkaccel.runtime.device import Device
from vkaccel.runtime.job import Job
from vkaccel.runtime.recorder import Recorder
from vkaccel.runtime.resource import Resource
from vkaccel.runtime.slot import Port, Slot
from vkaccel.runtime.tensor import Tensor

RING_SLOTS = 4
# On a CPU device a spinning wait takes a core from the job, so only jobs with less work than this get one.
_BRIEF_CPU_WORK = 10**6


class _Loaded:
    def __init__(self, backend: Backend, plan: Plan) -> None:
        self.backend = backend
        self.recorder = Recorder(backend, plan)
        self.lock = threading.Lock()
        self._ring: deque[Slot] = deque()  # least recently used first

    def free_slot(self) -> Slot:
        """When every slot is taken, this waits for the oldest job and moves its outputs out."""
        for slot in self._ring:
            if slot.job is None:
                break
        else:
            if len(self._ring) < RING_SLOTS:
                self._ring.appendleft(Slot(self.backend))
            slot = self._ring[0]
            if (job := slot.job) is not None:
                job.result()
        self._ring.remove(slot)
        self._ring.append(slot)
        return slot


class Program(Resource[_Loaded]):
    """Made by `vkaccel.load`. Threads may share it."""

    def __init__(self, device: Device, plan: Plan) -> None:
        super().__init__(_Loaded(device._open_state(), plan))
        self.device = device
        self.inputs = tuple(storage.spec for storage in plan.inputs)
        self.outputs = tuple(storage.spec for storage in plan.outputs)
        self._input_storages = {storage.spec.name: storage for storage in plan.inputs}
        self._output_storages = {storage.spec.name: storage for storage in plan.outputs}
        self._brief = device.info.kind != "cpu" or sum(dispatch.work for dispatch in plan.dispatches) < _BRIEF_CPU_WORK
        device._adopt(self)

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as arrays that the caller owns."""
        return self.submit(inputs).result()

    def submit(self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None) -> Job:
        """Starts a run. Arrays are copied before this returns; Tensors are bound, and `out` Tensors receive outputs."""
        loaded = self._open_state()
        values = self._checked_inputs({} if inputs is None else inputs)
        targets = {} if out is None else self._checked_targets(out, values)
        with loaded.lock:
            loaded.backend.context.ensure_usable()
            slot = loaded.free_slot()
            buffers, uploads, downloads = [], [], []
            outputs: dict[str, Port | Tensor] = {}
            for storage, value in zip(self._input_storages.values(), values, strict=True):
                if isinstance(value, Buffer):
                    value.flush()
                    buffers.append(value)
                    continue
                port = slot.port(storage, is_output=False)
                port.put(value)
                buffers.append(port.buffer)
                if port.copy:
                    uploads.append(port.copy)
            for name, storage in self._output_storages.items():
                if out and name in targets:
                    outputs[name] = out[name]
                    buffers.append(targets[name])
                    continue
                port = outputs[name] = slot.port(storage, is_output=True)
                buffers.append(port.buffer)
                if port.copy:
                    downloads.append(port.copy)

            batches = loaded.recorder.batches(buffers, uploads, downloads)
            submission = loaded.backend.queue.submit(batches, held=(loaded.recorder, buffers, uploads, downloads))
            for buffer in buffers:
                buffer.last_use = submission
            job = slot.job = Job(submission, slot, outputs, self._brief)
        return job

    def _checked_inputs(self, inputs: Mapping[str, Any]) -> list[Array | Buffer]:
        if not (type(inputs) is dict or isinstance(inputs, Mapping)):
            raise InputError(f"inputs are a dict by name, not {type(inputs).__name__}; {_takes(self.inputs)}")
        if inputs.keys() != self._input_storages.keys():
            problems = [f"there is no input {name!r}" for name in inputs if name not in self._input_storages]
            problems += [f"input {name!r} is missing" for name in self._input_storages if name not in inputs]
            raise InputError(f"{', '.join(problems)}; {_takes(self.inputs)}")
        values: list[Array | Buffer] = []
        for spec in self.inputs:
            value = inputs[spec.name]
            if type(value) is np.ndarray and value.shape == spec.shape and value.dtype == spec.dtype:
                values.append(value)
            elif isinstance(value, Tensor):
                values.append(self._bound(value, spec, "input"))
            else:
                values.append(conformed(value, spec.shape, spec.dtype, f"input {spec.name!r}"))
        return values

    def _checked_targets(self, out: Mapping[str, Tensor], inputs: list[Array | Buffer]) -> dict[str, Buffer]:
        if not isinstance(out, Mapping):
            raise InputError(f"out is a dict of output names to Tensors, not {type(out).__name__}")
        targets: dict[str, Buffer] = {}
        for name, tensor in out.items():
            if name not in self._output_storages:
                raise InputError(f"there is no output {name!r}; the outputs are {list(self._output_storages)}")
            if not isinstance(tensor, Tensor):
                raise InputError(f"out[{name!r}] is {type(tensor).__name__}; pass a Tensor from device.empty()")
            buffer = self._bound(tensor, self._output_storages[name].spec, "output")
            if any(buffer is other for other in (*inputs, *targets.values())):
                raise InputError(f"the Tensor for output {name!r} is also an input or another output; give it its own")
            targets[name] = buffer
        return targets

    def _bound(self, tensor: Tensor, spec: TensorSpec, role: str) -> Buffer:
        if tensor.device is not self.device:
            raise InputError(
                f"the Tensor for {role} {spec.name!r} belongs to another Device; make it on program.device"
            )
        if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
            raise InputError(f"{role} {spec} was given {tensor}; a Tensor is bound as it is, so it must match")
        if tensor.closed:
            raise InputError(f"the Tensor for {role} {spec.name!r} is closed; make a new one")
        return tensor._open_state()

    def __repr__(self) -> str:
        return f"<Program on {self.device.info.name}: {_listed(self.inputs)} -> {_listed(self.outputs)}>"


def _listed(specs: tuple[TensorSpec, ...]) -> str:
    return ", ".join(map(str, specs)) or "nothing"


def _takes(specs: tuple[TensorSpec, ...]) -> str:
    return f"the program takes {_listed(specs)}"
