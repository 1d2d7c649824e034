"""Files: writing one whole or not at all, and keeping weights in files so that they take none of the host's memory."""

import mmap
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vkaccel.errors import InputError, OutOfMemoryError

# Up to this much stays in memory. More is mapped from a file.
KEPT_BYTES = 2**24


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path is a string or a Path, not {type(path).__name__}")
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                yield file
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {getattr(error, 'strerror', error)}") from error


def file_stamp(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """It changes when the file does."""
    with suppress(OSError, ValueError):
        status = Path(path).stat()
        return status.st_size, status.st_mtime_ns
    return None


class ModelFiles:
    """The files of one model. Past the first KEPT_BYTES they are mapped, so they must not be rewritten while in use."""

    def __init__(self) -> None:
        self.stamps: dict[Path, object] = {}
        self.main = memoryview(b"")  # the model's own bytes
        self._contents: dict[Path, memoryview] = {}
        self._mapped: dict[Path, os.stat_result] = {}
        self._room = KEPT_BYTES

    def read(self, path: Path) -> memoryview:
        if (path := path.absolute()) not in self._contents:
            self.stamps[path] = file_stamp(path)
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size <= self._room:
                    self._room -= status.st_size
                    self._contents[path] = memoryview(file.read())
                else:
                    self._contents[path], self._mapped[path] = _mapped(file), status
        return self._contents[path]

    def check_unchanged(self) -> None:
        """A file that was deleted or replaced by another is still there to be read. One that was rewritten is not."""
        for path, old in self._mapped.items():
            with suppress(OSError):
                if os.path.samestat(old, path.stat()) and file_stamp(path) != (old.st_size, old.st_mtime_ns):
                    raise InputError(f"{str(path)!r} was rewritten after it was loaded; load it again")

    def __reduce__(self) -> tuple[Any, ...]:
        """A model pickles with its weights in it."""
        return ModelFiles, ()


def _mapped(file: BinaryIO) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def spooled(arrays: Iterable[NDArray[Any]], nbytes: int) -> list[NDArray[Any]]:
    """Copies of the arrays, which take `nbytes` in all. Large ones lie in a nameless file, if the disk has room."""
    has_room = False
    with suppress(OSError):
        has_room = nbytes > KEPT_BYTES and shutil.disk_usage(tempfile.gettempdir()).free > 2 * nbytes
    if not has_room:
        return [array.copy() for array in arrays]
    try:
        with tempfile.TemporaryFile() as file:
            layouts = []
            for array in arrays:
                file.write(bytes(-file.tell() % 64))
                layouts.append((array.shape, array.dtype, file.tell()))
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            memory = _mapped(file)
    except OSError as error:
        raise OutOfMemoryError(f"cannot keep weights in a temporary file: {error.strerror}; set TMPDIR") from error
    return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in layouts]


def spooled_bytes(data: bytes | bytearray | memoryview) -> memoryview:
    array = np.frombuffer(data if memoryview(data).contiguous else bytes(data), np.uint8)
    return spooled([array], array.nbytes)[0].data
