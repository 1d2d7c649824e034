"""What a Program was loaded from, so that it can be pickled, kept without a copy of the weights in memory."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vkaccel.errors import InputError
from vkaccel.files import file_stamp
from vkaccel.formats import Model, read_model
from vkaccel.graph.arrays import as_array

# What came from memory goes to a nameless temporary file once it is larger than this.
_MOST_KEPT_BYTES = 2**20


class Recipe:
    def __init__(self, model: Model, stamps: Mapping[Path, object], constants: Mapping[str, Any] | None) -> None:
        """A memoryview is kept as it is, so it must be one that `spooled_bytes` made."""
        self._path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        self._bytes = model if isinstance(model, memoryview) else None
        self._stamps, self._lock = stamps, threading.Lock()
        self._spool, self._failure = tempfile.SpooledTemporaryFile(_MOST_KEPT_BYTES), ""  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        arrays = {name: as_array(value, name) for name, value in (constants or {}).items()}
        kept = None if self._path or self._bytes else model
        try:
            pickle.dump((kept, arrays), self._spool, pickle.HIGHEST_PROTOCOL)
            self._spool.flush()
        except OSError as error:  # it must not fail a load, since few Programs are ever pickled
            self._failure = f"its model could not be kept in a temporary file ({error.strerror})"
            with suppress(OSError):
                self._spool.close()

    def model_and_constants(self) -> tuple[object, Mapping[str, Any]]:
        for path, stamp in self._stamps.items():
            if file_stamp(path) != stamp:
                raise InputError(f"the Program cannot be pickled: {str(path)!r} has changed or gone; load it again")
        if self._failure:
            raise InputError(f"the Program cannot be pickled: {self._failure}")
        with self._lock:
            self._spool.seek(0)
            model, constants = pickle.load(self._spool)
        return read_model(self._path) if self._path else bytes(self._bytes) if self._bytes else model, constants
