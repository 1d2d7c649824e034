"""A graph that is ready to run on a device."""

import math
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vkaccel.errors import InputError
from vkaccel.graph.arrays import conformed
from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.lowering.plan import Plan
from vkaccel.native.backend import Backend
from vkaccel.native.deadline import Lock, in_time, time_left, within
from vkaccel.native.memory import Buffer
from vkaccel.native.pipelines import Progress
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.runtime.device import Device
from vkaccel.runtime.job import Job, seconds
from vkaccel.runtime.recipe import Recipe
from vkaccel.runtime.recorder import Recorder
from vkaccel.runtime.residents import Residents
from vkaccel.runtime.resource import Resource
from vkaccel.runtime.slot import Port, Slot
from vkaccel.runtime.steering import Steering
from vkaccel.runtime.tensor import Tensor

RING_SLOTS = 4
# On a CPU device a spinning wait takes a core from the job, so only jobs with less work than this get one.
_BRIEF_CPU_WORK = 10**6
# For each event loop and Program, the semaphore at which tasks queue for the ring.
_turns = weakref.WeakKeyDictionary[object, weakref.WeakValueDictionary["Program", Any]]()


class _Loaded:
    def __init__(self, backend: Backend, plan: Plan, residents: Residents) -> None:
        self.backend, self.residents = backend, residents
        self.plan = replace(plan, constants={})  # the weights are on the device now
        self.steered = len(plan.stages) > 1
        self.variables = [self.residents.buffers[storage] for storage in plan.variables]
        self.lock = Lock()
        self._ring = deque([Slot(backend, plan, Recorder(backend, plan, self.residents))])  # least recently used first

    def working_bytes(self) -> int:
        slots = self._ring.copy()
        return len({slot.recorder for slot in slots}) * sum(self.plan.arena.pool_sizes) + sum(s.nbytes for s in slots)

    def free_slot(self) -> Slot:
        """When every slot is taken, this waits for the oldest job and moves its outputs out."""
        for slot in self._ring:
            if slot.work is None:
                break
        else:
            slot = self._ring[0]
            if len(self._ring) < RING_SLOTS:
                # Jobs with control flow interleave on the queue, so they cannot share an arena.
                recorder = Recorder(self.backend, self.plan, self.residents) if self.steered else slot.recorder
                self._ring.append(slot := Slot(self.backend, self.plan, recorder))
            elif (job := slot.job()) is not None:
                job._collect()
            elif (work := slot.work) is not None:
                in_time(work.wait(time_left()))
        self._ring.remove(slot)
        self._ring.append(slot)
        return slot


class Program(Resource[_Loaded]):
    """Made by `vkaccel.load`. Threads may share it."""

    _recipe: Recipe | None = None

    def __init__(
        self, device: Device, plan: Plan, progress: Progress | None = None, stopwatch: Stopwatch | None = None
    ) -> None:
        backend = device._open_state()
        super().__init__(_Loaded(backend, plan, Residents(backend, plan, progress, stopwatch)))
        self.device = device
        self.inputs, self.outputs = tuple(plan.inputs), tuple(plan.outputs)
        self._input_names, self._output_specs = (
            {spec.name for spec in self.inputs},
            {spec.name: spec for spec in self.outputs},
        )
        self._brief = device.info.kind != "cpu" or sum(dispatch.work for dispatch in plan.dispatches) < _BRIEF_CPU_WORK
        device._adopt(self)

    def run(self, inputs: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> dict[str, Array]:
        """The outputs by name, in the graph's order, as arrays that the caller owns.

        A timeout, which raises TimeoutError, or an interrupt cancels any control flow that is left.
        """
        return self._run(inputs, None) if timeout is None else within(seconds(timeout), self._run, inputs, timeout)

    def _run(self, inputs: Mapping[str, Any] | None, timeout: float | None) -> dict[str, Array]:
        job = self.submit(inputs)
        try:
            return job.result(timeout)
        except BaseException:
            job.cancel()
            raise

    async def run_async(
        self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None
    ) -> dict[str, Any]:
        """As `await submit(...)`, but whatever `submit` would wait for, the event loop goes on."""
        import asyncio  # slow to import, and whoever awaits has it already

        loop_turns = _turns.setdefault(asyncio.get_running_loop(), weakref.WeakValueDictionary())
        async with loop_turns.setdefault(self, asyncio.Semaphore(RING_SLOTS)):
            await asyncio.sleep(0)  # or many tasks whose jobs end at once would hold up the loop together
            job, patience = None, 1.0
            with suppress(TimeoutError):
                job = within(-math.inf, self.submit, inputs, out)
            # A thread does the waiting, in bounded turns so that it does not long outlive a cancelled task.
            while job is None:
                with suppress(TimeoutError):
                    job = await asyncio.to_thread(within, patience, self.submit, inputs, out)
                patience *= 2
            return await job

    def submit(self, inputs: Mapping[str, Any] | None = None, out: Mapping[str, Tensor] | None = None) -> Job:
        """Starts a run. Arrays are copied before this returns; Tensors are bound, and `out` Tensors receive outputs."""
        loaded = self._open_state()
        values = self._checked_inputs({} if inputs is None else inputs)
        targets = {} if out is None else self._checked_targets(out, values)
        with loaded.lock:
            loaded.backend.context.ensure_usable()
            slot = loaded.free_slot()
            buffers, uploads, downloads, shared = [], [], [], loaded.variables.copy()
            outputs: dict[str, Port | Tensor] = {}
            for spec, value in zip(self.inputs, values, strict=True):
                if isinstance(value, Buffer):
                    shared.append(value)
                    buffers.append(value)
                    continue
                port = slot.port(spec, is_output=False)
                port.put(value)
                buffers.append(port.buffer)
                if port.copy:
                    uploads.append(port.copy)
            for name, spec in self._output_specs.items():
                if out and name in targets:
                    outputs[name] = out[name]
                    shared.append(targets[name])
                    buffers.append(targets[name])
                    continue
                port = outputs[name] = slot.port(spec, is_output=True)
                buffers.append(port.buffer)
                if port.copy:
                    downloads.append(port.copy)
            for buffer in shared:
                buffer.settle()
            if slot.status is not None:
                slot.status.clear()
                buffers.append(slot.status.buffer)

            batches, held = (
                slot.recorder.batches(buffers, uploads, downloads),
                (slot.recorder, buffers, uploads, downloads),
            )
            if not loaded.steered:
                return Job(loaded.backend.queue.submit(batches[0], held, shared), slot, outputs, self._brief)
            assert slot.status is not None
            steering = Steering(loaded.backend.queue, loaded.plan.stages, batches, slot.status, held, shared)
            job = Job(steering, slot, outputs, self._brief)
            if not (targets or loaded.variables):  # once the job is dropped, nothing can tell how it ends
                weakref.finalize(job, steering.cancel)
            return job

    def output_specs(self, inputs: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
        """What a run on these inputs gives, with a size for each symbolic dimension."""
        self._checked_inputs(inputs)
        return self.outputs

    @property
    def working_bytes(self) -> int:
        """The device memory that it holds besides its weights: the arena, and room for arrays on their way."""
        loaded = self._state
        return 0 if loaded is None else loaded.working_bytes()

    def variables(self) -> dict[str, Array]:
        """The values that the jobs submitted so far leave in the graph's variables, by name."""
        loaded = self._open_state()
        pairs = zip(loaded.plan.variables, loaded.variables, strict=True)
        with loaded.lock:
            return {
                storage.spec.name: loaded.backend.transfers.download(buffer, storage.spec) for storage, buffer in pairs
            }

    def reset_variables(self) -> None:
        """Gives each variable its initial value, after the jobs submitted so far."""
        loaded = self._open_state()
        with loaded.lock:
            for initial, buffer in zip(loaded.plan.variables.values(), loaded.variables, strict=True):
                loaded.backend.transfers.upload(buffer, initial)

    def _checked_inputs(self, inputs: Mapping[str, Any]) -> list[Array | Buffer]:
        if type(inputs) is not dict or inputs.keys() != self._input_names:
            check_names(self.inputs, inputs)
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
            if name not in self._output_specs:
                raise InputError(f"there is no output {name!r}; the outputs are {list(self._output_specs)}")
            if not isinstance(tensor, Tensor):
                raise InputError(f"out[{name!r}] is {type(tensor).__name__}; pass a Tensor from device.empty()")
            buffer = self._bound(tensor, self._output_specs[name], "output")
            if any(buffer is other for other in (*inputs, *targets.values())):
                raise InputError(f"the Tensor for output {name!r} is also an input or another output; give it its own")
            targets[name] = buffer
        return targets

    def _bound(self, tensor: Tensor, spec: TensorSpec, role: str) -> Buffer:
        if tensor.closed:
            raise InputError(f"the Tensor for {role} {spec.name!r} is closed; make a new one")
        buffer = tensor._open_state()
        if buffer.block.context is not self._open_state().backend.context:
            raise InputError(
                f"the Tensor for {role} {spec.name!r} belongs to another Device; make it on program.device"
            )
        if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
            raise InputError(f"{role} {spec} was given {tensor}; a Tensor is bound as it is, so it must match")
        return buffer

    def close(self) -> None:
        super().close()
        self._recipe = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It reopens on the default device of the process that unpickles it, with its variables as they began."""
        self._open_state()
        if self._recipe is None:
            raise InputError("only a Program that vkaccel.load made can be pickled")
        return self._recipe.reduced()

    def __repr__(self) -> str:
        return f"<Program on {self.device.info.name}: {_listed(self.inputs)} -> {_listed(self.outputs)}>"


def check_names(specs: tuple[TensorSpec, ...], inputs: Mapping[str, Any]) -> None:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs are a dict by name, not {type(inputs).__name__}; {_takes(specs)}")
    names = {spec.name for spec in specs}
    problems = [f"there is no input {name!r}" for name in inputs if name not in names]
    problems += [f"input {spec.name!r} is missing" for spec in specs if spec.name not in inputs]
    if problems:
        raise InputError(f"{', '.join(problems)}; {_takes(specs)}")


def _listed(specs: tuple[TensorSpec, ...]) -> str:
    return ", ".join(map(str, specs)) or "nothing"


def _takes(specs: tuple[TensorSpec, ...]) -> str:
    return f"the program takes {_listed(specs)}"
