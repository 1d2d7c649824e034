import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vkaccel
from tests.support import identity_graph, normal, shared
from vkaccel import InputError, InvalidGraphError, UnsupportedError
from vkaccel.formats import read_model
from vkaccel.formats.tosa import schema, writer
from vkaccel.formats.tosa.table import Allowance, Table
from vkaccel.graph import dtypes
from vkaccel.passes import prepare


def saved(graph, folder):
    graph.save(folder / "model.tosa")
    return (folder / "model.tosa").read_bytes()


def linear_graph():
    builder = vkaccel.GraphBuilder()
    product = builder.matmul(builder.input("x", (2, 3, 5)), builder.constant(normal(0, 2, 5, 7)))
    return builder.build(builder.identity(product, name="y"))


def patched(data, table, slot, number):
    at = table._field(slot)
    return data[:at] + struct.pack("<i", number) + data[at + 4 :]


def with_version(data, major, minor):
    version = Table(data, Allowance(data)).table(schema.GraphField.version)
    return patched(patched(data, version, schema.VersionField.major, major), version, schema.VersionField.minor, minor)


def main_block(data):
    return Table(data, Allowance(data)).tables(schema.GraphField.regions)[0].tables(schema.RegionField.blocks)[0]


@pytest.mark.parametrize("inline_bytes", [writer.MAX_INLINE_BYTES, 0], ids=["inline", "after"])
def test_every_dtype_survives_saving(tmp_path, monkeypatch, inline_bytes):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", inline_bytes)
    builder = vkaccel.GraphBuilder()
    arrays = [np.arange(-7, 8).reshape(3, 5).astype(dtype) for dtype in dtypes.ALL]
    arrays += [np.array([-(2**47), 2**47 - 1]), np.array(2.5, np.float32)]
    graph = builder.build(*(builder.constant(array, name=f"ü [b]{n}\n") for n, array in enumerate(arrays)))
    again = prepare(read_model(saved(graph, tmp_path)))
    assert again.outputs == graph.outputs
    assert [values.tobytes() for values in again.constants.values()] == [array.tobytes() for array in arrays]


def test_the_reference_model_runs_a_saved_graph_and_agrees(tmp_path, device):
    reference = Path(sys.executable).with_name("tosa_reference_model")
    if not reference.exists():
        pytest.skip("tosa-tools is not installed")
    saved(linear_graph(), tmp_path)
    np.save(tmp_path / "x.npy", x := normal(1, 2, 3, 5))
    files = ["--tosa_file=model.tosa", "--ifm_name=x", "--ifm_file=x.npy", "--ofm_name=y", "--ofm_file=y.npy"]
    subprocess.run([reference, *files, "--flatbuffer_dir=.", "--output_dir=."], cwd=tmp_path, check=True)
    result = vkaccel.load(tmp_path / "model.tosa", device=device).run({"x": x})["y"]
    np.testing.assert_allclose(result, np.load(tmp_path / "y.npy"), atol=1e-5)


def test_all_real_files_are_valid():
    paths = [*shared("corpus").glob("*.tosa"), *shared("models").glob("*/model.tosa")]
    assert len(paths) == 52
    for path in paths:
        assert prepare(read_model(path)).outputs


def test_every_truncation_is_refused(tmp_path):
    data = saved(linear_graph(), tmp_path)
    for length in range(len(data.rstrip(b"\0"))):
        with pytest.raises(InvalidGraphError, match=r"again|pass a binary \.tosa"):
            vkaccel.load(data[:length])


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"", InvalidGraphError, "empty; export or download it again"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), InvalidGraphError, "not an ONNX or TOSA model.*PNG"),
        (b'{"version": {"_major": 1}}', InvalidGraphError, "tosa_json2fbbin"),
        (b"version https://git-lfs.github.com/spec/v1\n", InvalidGraphError, "git lfs pull"),
        (b"\x08\x08\x12\x07pytorch\x1a\x032.1", InvalidGraphError, "ONNX file has no outputs"),
    ],
)
def test_foreign_files(tmp_path, content, error, message):
    (tmp_path / "m.tosa").write_bytes(content)
    with pytest.raises(error, match=f"m.tosa'.*{message}"):
        vkaccel.load(tmp_path / "m.tosa")


def test_models_that_cannot_be_read(tmp_path):
    for model, message in [
        (tmp_path / "none", "No such file"),
        (tmp_path, "cannot read"),
        (3, "not int"),
        ("\0", "null"),
    ]:
        with pytest.raises(InputError, match=message):
            vkaccel.load(model)


def test_versions(tmp_path):
    data = saved(identity_graph(3), tmp_path)
    assert prepare(read_model(with_version(data, 1, 1))).operators
    for major, minor in [(0, 80), (2, 0)]:
        with pytest.raises(UnsupportedError, match=rf"TOSA {major}\.{minor}; export it as TOSA 1\.0"):
            vkaccel.load(with_version(data, major, minor))


@pytest.mark.parametrize(
    ("minor", "code", "error", "message"),
    [
        (0, 999, InvalidGraphError, "operator number 999.*unknown to TOSA 1.0"),
        (1, 0, InvalidGraphError, "operator number 0"),
        (1, 999, UnsupportedError, "operator number 999.*export the model as TOSA 1.0"),
        (1, 101, UnsupportedError, "cannot run ARGMIN"),
    ],
)
def test_unknown_operators(tmp_path, minor, code, error, message):
    data = with_version(saved(identity_graph(3), tmp_path), 1, minor)
    (operator,) = main_block(data).tables(schema.BlockField.operators)
    with pytest.raises(error, match=message):
        vkaccel.load(patched(data, operator, schema.OperatorField.op, code))


def test_const_values_may_be_padded_but_not_short(tmp_path):
    builder = vkaccel.GraphBuilder()
    graph = builder.build(builder.constant([1.0, 2.0], name="c"))
    padded, short = (replace(graph, constants={"c": np.arange(1, n, dtype=np.float32)}) for n in (400, 2))
    assert read_model(saved(padded, tmp_path)).constants["c"].tolist() == [1, 2]
    with pytest.raises(InvalidGraphError, match=r"'c'.*needs 8 bytes of values, but the file holds 4"):
        vkaccel.load(saved(short, tmp_path))


def test_a_const_that_is_also_an_input_takes_its_values_from_constants(tmp_path):
    graph = replace(identity_graph(2), constants={"x": np.empty(0, np.float32)})
    assert prepare(read_model(saved(graph, tmp_path)), {"x": [1, 2]}).constants["x"].tolist() == [1, 2]


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    before = saved(identity_graph(3), tmp_path)
    monkeypatch.setattr(
        writer._Writer, "file", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device"))
    )
    with pytest.raises(InputError, match="No space left"):
        linear_graph().save(tmp_path / "model.tosa")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
