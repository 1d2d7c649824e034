"""Files: writing one so that a failure leaves what was there before, and telling that one has changed."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vkaccel.errors import InputError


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
