"""The driver's compiled pipelines, kept on disk. The cache is disposable, so no trouble with its file is an error."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from vkaccel.errors import InputError
from vkaccel.files import replacing
from vkaccel.native.api import vk
from vkaccel.native.context import Context

# A cache only grows, so one that has reached this size is started afresh.
MAX_BYTES = 2**27
_DIGEST_BYTES = 32


class PipelineCache:
    def __init__(self, context: Context) -> None:
        folder = os.environ.get("VKACCEL_CACHE_DIR") or platformdirs.user_cache_dir("vkaccel")
        self._context, self._path = context, Path(folder, f"pipelines-{context.adapter.cache_key}.bin")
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
