"""The memory through which one job's NumPy inputs and outputs pass."""

import weakref
from typing import TYPE_CHECKING

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import TensorSpec
from vkaccel.lowering.plan import Plan, padded
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Copy
from vkaccel.native.memory import Work
from vkaccel.native.transfer import typed_view
from vkaccel.runtime.recorder import Recorder

if TYPE_CHECKING:
    from vkaccel.runtime.job import Job

# Where the device's memory is its own, a slot keeps this much host memory, whose copies run as part of the job.
# Larger tensors go through the device's bounded staging, which waits for the queue.
MIRROR_BYTES = 128 * 2**20


class Port:
    """One input or output: the buffer that kernels bind, and the host's way to it."""

    def __init__(self, backend: Backend, spec: TensorSpec, is_output: bool, mirror_room: int) -> None:
        self._transfers, self._spec = backend.transfers, spec
        self.buffer = backend.allocator.allocate(padded(spec.nbytes), "device")
        direct = self.buffer.kind.cached if is_output else self.buffer.kind.visible
        self.copy: Copy | None = None
        self._host = self.buffer if direct else None
        if not direct and 0 < spec.nbytes <= mirror_room:
            self._host = backend.allocator.allocate(spec.nbytes, "host")
            ends = (self.buffer, self._host) if is_output else (self._host, self.buffer)
            self.copy = Copy(*ends, [(0, 0, spec.nbytes)])
        if self._host is not None:
            self._view = typed_view(self._host, spec)

    def put(self, values: Array) -> None:
        if self._host is None:
            self._transfers.upload(self.buffer, values)
        else:
            self._view[...] = values
            self._host.flush()

    def take(self) -> Array:
        if self._host is None:
            return self._transfers.download(self.buffer, self._spec)
        self._host.invalidate()
        return self._view.copy()


class Status:
    """The words in which kernels report a condition and faults."""

    def __init__(self, backend: Backend, spec: TensorSpec, faults: tuple[tuple[str, str], ...]) -> None:
        self.buffer, self._faults = backend.allocator.allocate(padded(spec.nbytes), "host"), faults
        self._words = typed_view(self.buffer, spec)

    def clear(self) -> None:
        self._words.fill(0)
        self.buffer.flush()

    def condition(self) -> bool:
        self.buffer.invalidate()
        return bool(self._words[0])

    def fault(self) -> str | None:
        """The earliest, since it may have caused the others."""
        self.buffer.invalidate()
        words = self._words.tolist()
        for number, (before, after) in enumerate(self._faults):
            happened, low, high = words[1 + 3 * number : 4 + 3 * number]
            if happened:
                return f"{before} {high << 32 | low % 2**32} {after}"
        return None


class Slot:
    def __init__(self, backend: Backend, plan: Plan, recorder: Recorder) -> None:
        self._backend, self.recorder = backend, recorder
        self._ports: dict[tuple[str, bool], Port] = {}
        self._mirror_room = MIRROR_BYTES
        self.nbytes = 0  # of its ports
        self.status = None if plan.status is None else Status(backend, plan.status.spec, plan.faults)
        # The work that is using the slot, and its Job, unless the caller has dropped that.
        self.work: Work | None = None
        self.job: weakref.ref[Job]

    def port(self, spec: TensorSpec, is_output: bool) -> Port:
        """Made on first use, so that a tensor that is always bound as a Tensor takes no memory here."""
        port = self._ports.get((spec.name, is_output))
        if port is None:
            port = self._ports[spec.name, is_output] = Port(self._backend, spec, is_output, self._mirror_room)
            self._mirror_room -= spec.nbytes if port.copy else 0
            self.nbytes += spec.nbytes
        return port
