"""One run of a Program: its arguments, and their binding to a plan."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from vkaccel.errors import OutOfMemoryError
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Copy
from vkaccel.native.memory import Buffer
from vkaccel.plan.evaluation import Sizes
from vkaccel.plan.specs import Array, TensorSpec
from vkaccel.runtime.arguments import mismatch
from vkaccel.runtime.loaded import LoadedPlan
from vkaccel.runtime.recorder import Recorder
from vkaccel.runtime.slot import Pools, Slot
from vkaccel.runtime.tensor import Tensor


class Run:
    loaded: LoadedPlan
    sizes: Sizes
    recorder: Recorder
    outputs: dict[str, Any]  # a Port or a Tensor for each
    buffers: list[Buffer]  # of the inputs and the outputs
    held: tuple[object, ...] = ()  # all that the recorded commands use

    def __init__(
        self,
        slot: Slot,
        specs: Sequence[TensorSpec],
        inputs: Sequence[Array | Buffer],
        targets: Mapping[str, tuple[Tensor, Buffer]],
    ) -> None:
        """It copies the arrays into the slot."""
        self.slot, self.targets = slot, targets
        self._inputs: list[Buffer] = []
        self._uploads: list[Copy] = []
        self.shared = [buffer for _, buffer in targets.values()]  # the buffers that other jobs may use too
        for spec, value in zip(specs, inputs, strict=True):
            if isinstance(value, Buffer):
                self.shared.append(value)
                self._inputs.append(value)
                continue
            port = slot.port(spec, is_output=False)
            port.put(value)
            self._inputs.append(port.buffer)
            if port.copy:
                self._uploads.append(port.copy)

    def bind(
        self, backend: Backend, loaded: LoadedPlan, sizes: Sizes, pools: Pools, known: Mapping[Hashable, object]
    ) -> None:
        """Makes the recorder ready to run. `known` has the values of the Reads that are known."""
        try:
            layout = loaded.layout(sizes)
            arena = pools.reserve(layout.arena.pool_sizes)
        except OutOfMemoryError:
            layout = loaded.tight_layout(sizes)
            arena = pools.reserve(layout.arena.pool_sizes)
        recorder = loaded.recorders.get(self.slot.number)
        if recorder is None or recorder.layout is not layout or recorder.pools != [pool.extent for pool in arena]:
            recorder = loaded.recorders[self.slot.number] = Recorder(backend, loaded, layout, arena)

        # Until every size is known, an output might not fit the caller's Tensor, so it goes to a Port.
        targets = self.targets if self.targets and all(read.key in known for read in loaded.plan.reads) else {}
        buffers, downloads, self.outputs = self._inputs.copy(), [], {}
        for spec, shape in zip(loaded.plan.outputs, loaded.output_shapes(sizes), strict=True):
            if spec.name in targets:
                tensor, buffer = targets[spec.name]
                if tensor.shape != shape:
                    raise mismatch("output", spec._replace(shape=shape), tensor)
                self.outputs[spec.name] = tensor
                buffers.append(buffer)
                continue
            port = self.outputs[spec.name] = self.slot.port(spec, is_output=True)
            if port.shape != shape:
                port.resize(shape)
            buffers.append(port.buffer)
            if port.copy:
                downloads.append(port.copy)
        recorder.set_sizes(loaded, sizes)
        recorder.bind(buffers, self._uploads, downloads)
        self.loaded, self.sizes, self.recorder, self.buffers = loaded, sizes, recorder, buffers
        self.held = loaded, recorder, arena, buffers, self._uploads, downloads

    def fault(self) -> str | None:
        status = self.recorder.status
        return None if status is None else status.fault(lambda size: self.loaded.evaluator.value(size, self.sizes))
