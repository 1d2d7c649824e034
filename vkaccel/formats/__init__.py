"""Model files to Graphs and back."""

import os
from pathlib import Path
from typing import TypeAlias

from vkaccel.errors import Error, InputError, InvalidGraphError, UnsupportedError
from vkaccel.files import replacing
from vkaccel.formats.tosa.reader import read_tosa
from vkaccel.formats.tosa.schema import IDENTIFIER
from vkaccel.formats.tosa.writer import write_tosa
from vkaccel.graph.ir import Graph

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | Graph


def read_model(model: Model) -> Graph:
    """The graph in a file or in bytes, whose format is told by its content. It is not validated yet."""
    if isinstance(model, Graph):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return _parse(bytes(model))
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a model is a path, bytes or a Graph, not {type(model).__name__}")
    try:
        data = Path(model).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {os.fspath(model)!r}: {getattr(error, 'strerror', error)}") from error
    try:
        return _parse(data)
    except Error as error:
        raise type(error)(f"{os.fspath(model)!r}: {error}") from error


def write_model(graph: Graph, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        write_tosa(graph, file)


def _parse(data: bytes) -> Graph:
    if data[4:8] == IDENTIFIER:
        return read_tosa(data)
    if not data:
        raise InvalidGraphError("the model is empty; export or download it again")
    if data.startswith(b"version https://git-lfs"):
        raise InvalidGraphError("this is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    if len(data) > 8 and data[0] == 0x08 and data[2] in b"\x12\x1a\x3a\x42":  # ir_version, then another ONNX field
        raise UnsupportedError("this looks like ONNX, which this version cannot read; export the model to TOSA")
    raise InvalidGraphError(
        f"not a TOSA flatbuffer (it starts with {data[:8]!r}); pass a binary .tosa file, "
        "which `tosa-translate` makes from MLIR and `tosa_json2fbbin` from JSON"
    )
