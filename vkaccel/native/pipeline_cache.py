"""The driver's compiled pipelines, kept on disk."""

import hashlib
from contextlib import suppress

from vkaccel.errors import InputError
from vkaccel.files import replacing
from vkaccel.native.api import vk
from vkaccel.native.cache_folder import cache_file
from vkaccel.native.context import Context

# A cache only grows, so one that has reached this size is started afresh.
MAX_BYTES = 2**27
_DIGEST_BYTES = 32


class PipelineCache:
    def __init__(self, context: Context) -> None:
        self._context, self._path = context, cache_file(context.adapter, "pipelines", ".bin")
        stored = b""
        with suppress(OSError), self._path.open("rb") as file:
            stored = file.read(MAX_BYTES)
        # Drivers trust this data, and some crash on it if it is damaged.
        self._digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(data).digest() != self._digest:
            self._digest = data = b""
        self.handle = context.create(
            self, "PipelineCache", initialDataSize=len(data), pInitialData=vk.ffi.from_buffer(data)
        )

    def save(self) -> None:
        """Of processes that save at once, the last wins."""
        device, size = self._context.handle, vk.ffi.new("size_t *")
        if vk.vkGetPipelineCacheData(device, self.handle, size, vk.ffi.NULL):
            return
        room = bytearray(size[0])
        if vk.vkGetPipelineCacheData(device, self.handle, size, vk.ffi.from_buffer(room)):
            return
        data = room[: size[0]]
        if (digest := hashlib.sha256(data).digest()) != self._digest:
            with suppress(OSError, InputError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._path) as file:
                    file.write(digest + data)
                self._digest = digest
