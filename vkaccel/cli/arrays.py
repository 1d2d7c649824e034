"""The arrays that the command line reads, makes up and writes."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from vkaccel.errors import InputError
from vkaccel.files import replacing
from vkaccel.graph.dtypes import FLOATS, Array, DType
from vkaccel.graph.ir import TensorSpec

_DAMAGE = (ValueError, SyntaxError, TokenError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_named(options: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The arrays of NAME=FILE.npy and FILE.npz options. Paths may hold "=" too, so the inputs' names settle it."""
    arrays, dtypes, known = {}, {spec.name: spec.dtype for spec in specs}, ", ".join(map(str, specs)) or "none"
    for option in options:
        name = max((spec.name for spec in specs if option.startswith(f"{spec.name}=")), key=len, default=None)
        if name is None and not os.path.lexists(expanded(option)):
            raise InputError(f"{option!r} is neither a file nor NAME=FILE with an input's name; the inputs are {known}")
        path = expanded(option if name is None else option[len(name) + 1 :])
        found = _read(path)
        if name is not None and (name in found or len(found) == 1):
            found = {name: found.get(name, next(iter(found.values())))}
        elif name is not None:
            raise InputError(f"{str(path)!r} holds {list(found)}; save {name!r} under that name, or alone")
        elif len(found) == len(specs) == 1:
            found = dict(zip(dtypes, found.values(), strict=True))
        for name, array in found.items():
            if name not in dtypes:
                raise InputError(f"{str(path)!r} holds {name or 'an unnamed array'!r}, but the inputs are {known}")
            if name in arrays:
                raise InputError(f"input {name!r} is given twice; give it once")
            arrays[name] = _as_typed(array, dtypes[name])
    return arrays


def expanded(path: str | Path) -> Path:
    """A shell leaves the ~ in NAME=~/FILE alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises if there is no such user)


def _as_typed(array: Array, dtype: DType) -> Array:
    """An .npy file cannot name the ml_dtypes types, and holds them as plain bytes."""
    plain = array.dtype.kind == "V" and array.dtype.names is None
    return array.view(dtype) if plain and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize else array


def _read(path: Path) -> dict[str, Array]:
    """The one array of an .npy file has the name ""."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return (
                {"": loaded} if isinstance(loaded, np.ndarray) else {name: np.asarray(loaded[name]) for name in loaded}
            )
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except _DAMAGE as error:
        cause = "it holds text or Python objects" if "pickle" in str(error) else error
        raise InputError(
            f"{str(path)!r} is not a whole .npy or .npz file of numbers ({cause}); write it with numpy.save"
        ) from error


def made_up(spec: TensorSpec, random: np.random.Generator) -> Array:
    """Integers are 0 or 1, which are in range as indices and as masks."""
    values = (
        random.standard_normal(spec.shape, np.float32) if spec.dtype in FLOATS else random.integers(0, 2, spec.shape)
    )
    return np.asarray(values).astype(spec.dtype, copy=False)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, which cannot take a tensor named "file"."""
    for name in arrays:
        if zipfile.ZipInfo(name).filename != name:
            raise InputError(f"an .npz file cannot hold the name {name!r}; rename that output")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                stored = array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}")
                npy.write_array(entry, stored, allow_pickle=False)
