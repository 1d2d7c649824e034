"""The memory through which one job's NumPy inputs and outputs pass."""

from typing import TYPE_CHECKING

from vkaccel.graph.dtypes import Array
from vkaccel.lowering.plan import Storage
from vkaccel.native.backend import Backend
from vkaccel.native.commands import Copy
from vkaccel.native.transfer import typed_view

if TYPE_CHECKING:
    from vkaccel.runtime.job import Job

# Where the device's memory is its own, a slot keeps this much host memory, whose copies run as part of the job.
# Larger tensors go through the device's bounded staging, which waits for the queue.
MIRROR_BYTES = 128 * 2**20


class Port:
    """One input or output: the buffer that kernels bind, and the host's way to it."""

    def __init__(self, backend: Backend, storage: Storage, is_output: bool, mirror_room: int) -> None:
        self._transfers, self._spec = backend.transfers, storage.spec
        self.buffer = backend.allocator.allocate(storage.nbytes, "device")
        direct = self.buffer.kind.cached if is_output else self.buffer.kind.visible
        self.copy: Copy | None = None
        self._host = self.buffer if direct else None
        if not direct and storage.nbytes <= mirror_room:
            self._host = backend.allocator.allocate(storage.nbytes, "host")
            ends = (self.buffer, self._host) if is_output else (self._host, self.buffer)
            self.copy = Copy(*ends, [(0, 0, storage.spec.nbytes)])
        if self._host is not None:
            self._view = typed_view(self._host, storage.spec)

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


class Slot:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ports: dict[Storage, Port] = {}
        self._mirror_room = MIRROR_BYTES
        self.job: Job | None = None  # whose outputs it holds

    def port(self, storage: Storage, is_output: bool) -> Port:
        """Made on first use, so that a tensor that is always bound as a Tensor takes no memory here."""
        port = self._ports.get(storage)
        if port is None:
            port = self._ports[storage] = Port(self._backend, storage, is_output, self._mirror_room)
            self._mirror_room -= storage.nbytes if port.copy else 0
        return port
