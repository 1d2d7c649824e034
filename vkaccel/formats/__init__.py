"""Model files to Graphs and back."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from vkaccel.errors import Error, InputError, InvalidGraphError, UnsupportedError
from vkaccel.files import ModelFiles, replacing
from vkaccel.formats.tosa.reader import read_tosa
from vkaccel.formats.tosa.schema import IDENTIFIER
from vkaccel.formats.tosa.writer import write_tosa
from vkaccel.graph.ir import Graph

if TYPE_CHECKING:
    from vkaccel.formats.onnx.model import OnnxModel

MAX_FILE_BYTES = 2**34

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Graph


def read_model(model: Model, files: ModelFiles | None = None) -> "Graph | OnnxModel":
    """The graph in a file or in bytes, whose format is told by its content. It is not validated yet."""
    if isinstance(model, Graph) or type(model).__name__ == "OnnxModel":  # as a pickled Program holds
        return cast("Graph | OnnxModel", model)
    files = files or ModelFiles()
    if isinstance(model, bytes | bytearray | memoryview):
        files.main = memoryview(model)
        return _parse(files, None)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or a Graph, not {type(model).__name__}")
    try:
        if Path(model).is_char_device() or Path(model).is_block_device():
            raise ValueError("it is a device, not a file")
        _check_size(Path(model).stat().st_size)
        files.main = files.read(Path(model))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {os.fspath(model)!r}: {getattr(error, 'strerror', error)}") from error
    try:
        return _parse(files, Path(model))
    except Error as error:
        raise type(error)(f"{os.fspath(model)!r}: {error}") from error


def write_model(graph: Graph, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        write_tosa(graph, file)


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise UnsupportedError(f"the model takes {nbytes:,} bytes, and the limit is {MAX_FILE_BYTES:,}")


def _parse(files: ModelFiles, path: Path | None) -> "Graph | OnnxModel":
    data = bytes(files.main[:32])
    if data[4:8] == IDENTIFIER:
        return read_tosa(files.main)
    if not data:
        raise InvalidGraphError("the model is empty; export or download it again")
    if data.startswith(b"version https://git-lfs"):
        raise InvalidGraphError("this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if data[0] == 0x08:  # the tag of ir_version, which comes first
        if find_spec("onnx") is None:
            raise UnsupportedError("this is an ONNX model, which needs the onnx package; install vkaccel[onnx]")
        from vkaccel.formats.onnx.model import read_onnx

        return read_onnx(files, path)
    raise InvalidGraphError(
        f"not an ONNX or TOSA model (it starts with {data[:8]!r}); pass a binary .tosa file, "
        "which `tosa-translate` makes from MLIR and `tosa_json2fbbin` from JSON, or an .onnx file"
    )
