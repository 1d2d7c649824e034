"""The arrays that the command line reads, makes up and writes."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from vkaccel.errors import InputError
from vkaccel.files import replacing
from vkaccel.graph.dtypes import FLOATS, Array, DType
from vkaccel.graph.ir import TensorSpec


def read_named(options: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The arrays of NAME=FILE.npy options. Names and paths may both hold "=", so the model's own names settle it."""
    arrays, dtypes = {}, {spec.name: spec.dtype for spec in specs}
    for option in options:
        matches = [spec.name for spec in specs if option.startswith(f"{spec.name}=")]
        if not matches:
            known = ", ".join(map(str, specs)) or "none"
            raise InputError(f"{option!r} is not NAME=FILE.npy with the name of an input; the inputs are {known}")
        name = max(matches, key=len)
        if name in arrays:
            raise InputError(f"input {name!r} is given twice; give it once")
        arrays[name] = _as_typed(_read_npy(expanded(option[len(name) + 1 :])), dtypes[name])
    return arrays


def expanded(path: str | Path) -> Path:
    """A shell leaves the ~ in NAME=~/FILE alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises if there is no such user)


def _as_typed(array: Array, dtype: DType) -> Array:
    """An .npy file cannot name the ml_dtypes types, and holds them as plain bytes."""
    plain = array.dtype.kind == "V" and array.dtype.names is None
    return array.view(dtype) if plain and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize else array


def _read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.asarray(npy.read_array(file, allow_pickle=False))
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except (ValueError, SyntaxError, TokenError, EOFError, MemoryError) as error:
        raise InputError(
            f"{str(path)!r} is not a whole .npy file of numbers ({error}); write it with numpy.save"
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
