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
from vkaccel.graph.dtypes import FLOATS
from vkaccel.plan.specs import Array, DType, TensorSpec

_DAMAGE = (ValueError, SyntaxError, TokenError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_named(options: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """The arrays of NAME=FILE.npy and FILE.npz options."""
    arrays, dtypes = {}, {spec.name: spec.dtype for spec in specs}
    for option in options:
        name, path = _split(option, specs)
        for found, array in _read(path, [name] if name is not None else list(dtypes)).items():
            if found in arrays:
                raise InputError(f"input {found!r} is given twice; give it once")
            arrays[found] = _as_typed(array, dtypes[found])
    return arrays


def paths_in(options: Sequence[str]) -> list[Path]:
    """Whatever files the options may name."""
    starts = ((option, at + 1) for option in options for at, sign in enumerate(f"={option}", -1) if sign == "=")
    return [expanded(option[start:]) for option, start in starts]


def _split(option: str, specs: Sequence[TensorSpec]) -> tuple[str | None, Path]:
    """Names and paths may both hold "=", so the model's own names settle it."""
    name = max((spec.name for spec in specs if option.startswith(f"{spec.name}=")), key=len, default=None)
    if name is None and not os.path.lexists(expanded(option)):
        known = ", ".join(map(str, specs)) or "none"
        raise InputError(f"{option!r} is neither a file nor NAME=FILE with an input's name; the inputs are {known}")
    return name, expanded(option if name is None else option[len(name) + 1 :])


def expanded(path: str | Path) -> Path:
    """A shell leaves the ~ in NAME=~/FILE alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises if there is no such user)


def _as_typed(array: Array, dtype: DType) -> Array:
    """An .npy file cannot name the ml_dtypes types, and holds them as plain bytes."""
    plain = array.dtype.kind == "V" and array.dtype.names is None
    return array.view(dtype) if plain and dtype.isbuiltin != 1 and array.itemsize == dtype.itemsize else array


def _members(path: Path, held: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Which array of a file serves each input: by name, or else in order if there are as many unnamed ones."""
    if named := {name: name for name in wanted if name in held}:
        return named
    if len(held) == len(wanted) and (len(held) == 1 or list(held) == [f"arr_{n}" for n in range(len(held))]):
        return dict(zip(wanted, held, strict=True))
    found = list(held) if any(held) else "an unnamed array"
    raise InputError(
        f"{str(path)!r} holds {found}, and not {list(wanted)}; give one as NAME=FILE.npy, or name them in numpy.savez"
    )


def _read(path: Path, wanted: Sequence[str]) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            held = {"": loaded} if isinstance(loaded, np.ndarray) else loaded
            return {name: np.asarray(held[own]) for name, own in _members(path, list(held), wanted).items()}
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from error
    except _DAMAGE as error:
        cause = "it holds text or Python objects" if "pickle" in str(error) else error
        if "f1'" in str(error):
            raise InputError(
                f"NumPy cannot read back the float8_e5m2 in {str(path)!r}; save array.view('V1')"
            ) from error
        raise InputError(
            f"{str(path)!r} is not a whole .npy or .npz file of numbers ({cause}); write it with numpy.save"
        ) from error


def made_up(spec: TensorSpec, random: np.random.Generator) -> Array:
    """Integers are 0 or 1, which are in range as indices and as masks."""
    values = (
        random.standard_normal(spec.shape, np.float32) if spec.dtype in FLOATS else random.integers(0, 2, spec.shape)
    )
    return np.asarray(values).astype(spec.dtype, copy=False)


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """As numpy.save, or else as numpy.savez, which cannot take a tensor named "file"."""
    stored = {name: x if x.dtype.isbuiltin == 1 else x.view(f"V{x.itemsize}") for name, x in arrays.items()}
    if path.suffix.lower() == ".npy":
        if len(stored) != 1:
            raise InputError(f"an .npy file holds one array, and the model gives {len(stored)}; name an .npz file")
        with replacing(path) as file:
            npy.write_array(file, next(iter(stored.values())), allow_pickle=False)
        return
    for name in arrays:
        if zipfile.ZipInfo(name).filename != name:
            raise InputError(f"an .npz file cannot hold the name {name!r}; rename that output")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in stored.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write_array(entry, array, allow_pickle=False)
