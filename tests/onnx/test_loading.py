"""ONNX models as wholes: their files, their shapes and their errors."""

import json

import numpy as np
import onnx
import pytest

import vkaccel
from tests.onnx.models import assert_agree, check, oracle, parsed, run
from tests.support import normal, run_python
from vkaccel.cli import main
from vkaccel.compiler import Options, checked, compile_model
from vkaccel.formats import read_model
from vkaccel.passes.folding import stand_ins
from vkaccel.plan.limits import TYPICAL_GPU

WEIGHTS = normal(0, 128, 128)


def linear():
    return parsed("g (float[batch, 128] x) => (float[batch, 128] y) { y = MatMul(x, w) }", w=WEIGHTS)


def load(model, device, **options):
    return vkaccel.load(model.SerializeToString(), device=device, **options)


def test_any_batch_runs_on_one_copy_of_the_weights(own_device):
    program, backend = load(linear(), own_device), own_device._open_state()
    assert program.inputs == (("x", ("batch", 128), np.float32),)
    for batch in range(40):
        x = normal(batch, batch, 128)
        assert program.output_specs({"x": x})[0].shape == (batch, 128)
        assert_agree([program.run({"x": x})["y"]], [x @ WEIGHTS])
    assert len(program._state.plans.recent) <= 4
    assert len(backend.constants) == 1 and backend.context.live_objects["Pipeline"] <= 2
    with pytest.raises(vkaccel.InputError, match=r"has shape \[2, 5\]; pass shape \['batch', 128\]"):
        program.run({"x": np.zeros((2, 5))})


def test_tensors_in_and_out(any_memory_device):
    program, device = load(linear(), any_memory_device), any_memory_device
    for x in (normal(0, 3, 128), np.zeros((0, 128), np.float32)):
        y = program.submit({"x": device.tensor(x)}, out={"y": device.empty(x.shape, x.dtype)}).result()["y"]
        assert_agree([y.numpy(), program.run({"x": x})["y"]], [x @ WEIGHTS] * 2)


def test_an_input_that_decides_a_shape_is_read_before_the_run(device):
    model = parsed("g (float[12] x, int64[2] s) => (float[a, b] y) { t = Abs(s) y = Reshape(x, t) }")
    program, x = load(model, device), normal(0, 12)
    for shape in ([3, 4], [2, -6], [3, 4], device.tensor(np.array([1, 12]))):
        assert program.run({"x": x, "s": shape})["y"].tolist() == x.reshape(np.abs(shape)).tolist()
    with pytest.raises(vkaccel.InputError, match=r"Reshape 'y': a tensor of shape \[12\] cannot take shape \[5, 5\]"):
        program.run({"x": x, "s": [5, 5]})
    assert load(model, device, constants={"s": [6, 2]}).outputs[0].shape == (6, 2)


def test_if_on_the_device_and_on_the_host(device):
    branches = "<then_branch = a () => (float[n] p) { p = Add(x, x) }, else_branch = b () => (float[n] q) { %s }>"
    computed = "t = ReduceSum(x) zero = Constant<value_float = 0.0>() c = Greater(t, zero)"
    model = parsed(f"g (float[n] x) => (float[n] y) {{ {computed} y = If {branches % 'q = Identity(x)'} (c) }}")
    program = load(model, device)
    assert [program.run({"x": x})["y"].tolist() for x in ([1, 2], [-1, -2])] == [[2, 4], [-1, -2]]
    assert len(program._state.plans.recent) == 1
    model = parsed(f"g (float[n] x, bool c) => (float[m] y) {{ y = If {branches % 'q = Concat<axis = 0>(x, x)'} (c) }}")
    program = load(model, device)
    assert [program.run({"x": [1], "c": c})["y"].tolist() for c in (True, False)] == [[2], [1, 1]]


def test_functions_unsorted_nodes_and_an_input_that_is_an_output(device):
    model = parsed(
        """g (float[4] x) => (float[4] y, float[4] x) { y = own.Leak<slope = 0.5>(t) t = Softsign(x) }
        <domain: "own", opset_import: ["": 20]> Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    )
    x = np.float32([-3, -1, 0, 1])
    assert [y.tolist() for y in run(model, {"x": x}, device)] == [[-0.375, -0.25, 0, 0.5], x.tolist()]


def dispatches(model, *shapes):
    source = checked(read_model(model.SerializeToString()))
    return compile_model(source, Options(evaluate=stand_ins), TYPICAL_GPU, shapes).dispatches


def test_a_convolutional_block_stays_channels_last_and_fused(device):
    nodes = """a = Conv<pads = [1, 1, 1, 1]>(x, w) b = BatchNormalization(a, v, v, v, v) c = Relu(b)
        d = Conv<pads = [1, 1, 1, 1]>(c, w) e = Add(d, c) y = GlobalAveragePool(e)"""
    weights = {"w": normal(0, 16, 16, 3, 3), "v": abs(normal(1, 16))}
    model = parsed(f"g (float[1, 16, 12, 12] x) => (float[1, 16, 1, 1] y) {{ {nodes} }}", **weights)
    check(device, model, {"x": normal(2, 1, 16, 12, 12)})
    assert len(dispatches(model, (1, 16, 12, 12))) <= 5


def test_attention_as_pytorch_exports_it_is_fused_and_zeroes_masked_rows(device):
    nodes = """t = Transpose<perm = [0, 1, 3, 2]>(x) q = Mul(x, c) k = Mul(t, c) s = MatMul(q, k) b = Add(s, mask)
        p = Softmax(b) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, x)"""
    text = f"g (float[2, 2, 6, 8] x, float[6, 6] mask) => (float[2, 2, 6, 8] y) {{ {nodes} }}"
    model = parsed(text, c=np.float32(0.6), zero=np.float32(0))
    inputs = {"x": normal(0, 2, 2, 6, 8), "mask": np.where(np.tri(6, k=-1), 0, -np.inf).astype(np.float32)}
    assert not oracle(model, inputs)[0][:, :, 0].any()
    check(device, model, inputs)
    assert not any("matmul" in dispatch.kernel.module.name for dispatch in dispatches(model, (2, 2, 6, 8), (6, 6)))


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        (
            "g (float[2, 2] x) => (float y) { a = Det(x) b = Det(x) c = own.Mine(a, b) y = NonZero(c) }",
            vkaccel.UnsupportedError,
            r"cannot run Det \(2 times\), NonZero, own.Mine",
        ),
        ("g (double x) => (double y) { y = Abs(x) }", vkaccel.UnsupportedError, "'x' is float64"),
        (
            "g (float x, int32 n) => (float y) { y = Add(x, n) }",
            vkaccel.InvalidGraphError,
            "B is int32, but must be float32",
        ),
        (
            "g (float[2] x, float[3] z) => (float y) { y = Add(x, z) }",
            vkaccel.InvalidGraphError,
            "Add 'y': shape mismatch",
        ),
        (
            "g (bool c) => (float y) { y = If<then_branch = a (float p) => (float q) { q = Abs(p) }, "
            "else_branch = b () => (float s) { s = Cast<to = 1>(c) }>(c) }",
            vkaccel.InvalidGraphError,
            r"must take 0 inputs, but declares \['p'\]",
        ),
        (
            "g (int64 n, float x) => (float y) { y = Loop<body = b (int64 i, bool c, float p, float extra) "
            "=> (bool c, float q) { q = Add(p, extra) }>(n, , x) }",
            vkaccel.InvalidGraphError,
            "must take 3 inputs",
        ),
        ("g (float x) => (float y) { y = Abs(z) }", vkaccel.InvalidGraphError, "nothing gives tensor 'z'"),
        ("g (float x) => (float y) { y = Abs(z) z = Abs(y) }", vkaccel.InvalidGraphError, "cycle"),
        ("g (float x) => (float y) { y = Abs(x) y = Neg(x) }", vkaccel.InvalidGraphError, "value twice"),
        ("g (float x) => (float y) { y = Abs<axis = 1>(x) }", vkaccel.InvalidGraphError, "no attribute 'axis'"),
        ("g (float x) => (int32 y) { y = Abs(x) }", vkaccel.InvalidGraphError, "declared int32"),
    ],
)
def test_models_that_are_refused(text, error, message):
    with pytest.raises(error, match=message):
        vkaccel.load(parsed(text).SerializeToString())


def test_a_future_opset_a_cut_file_and_a_missing_extra(tmp_path):
    with pytest.raises(vkaccel.UnsupportedError, match="opset 99"):
        vkaccel.load(parsed("g (float x) => (float y) { y = Abs(x) }", opset=99).SerializeToString())
    with pytest.raises(vkaccel.InvalidGraphError, match="cut short"):
        vkaccel.load(linear().SerializeToString()[:-999])
    done = run_python(r"import sys, vkaccel; sys.modules['onnx'] = None; vkaccel.load(b'\x08\x09')")
    assert "install vkaccel[onnx]" in done.stderr


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(model := linear(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_loads_from_the_folder_or_a_download_cache(device, tmp_path):
    path, x, snapshot = with_external_data(tmp_path / "blobs"), normal(1, 2, 128), tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(path.with_name(name))
    for model in (path, snapshot / "model.onnx"):
        assert_agree(vkaccel.load(model, device=device).run({"x": x}).values(), [x @ WEIGHTS])
    with pytest.raises(vkaccel.InputError, match="load it by its path"):
        vkaccel.load(path.read_bytes())
    path.with_name("weights.bin").write_bytes(b"short")
    with pytest.raises(vkaccel.InvalidGraphError, match="too short"):
        vkaccel.load(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(vkaccel.InputError, match="not beside it"):
        vkaccel.load(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    (tmp_path / "other").write_bytes(WEIGHTS.tobytes())
    location = {"parent": "../other", "absolute": str(tmp_path / "other"), "link": "link"}[way]
    path = with_external_data(tmp_path / "model", location)
    path.with_name("link").symlink_to(tmp_path / "other")
    with pytest.raises(vkaccel.InvalidGraphError, match="outside the model's folder"):
        vkaccel.load(path)


def test_the_commands_take_onnx(selector, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["vkaccel", *arguments, "--json"])
        assert not main()
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")
    np.save("x.npy", x := normal(1, 5, 128))
    assert command("inspect", "model.onnx", "--dim", "batch=7")["outputs"][0]["shape"] == [7, 128]
    assert command("bench", "model.onnx", "--seconds", "0", "--profile")["profile"][0]["flops"] == 2 * 128 * 128
    command("run", "model.onnx", "--input", "x=x.npy", "--output", "y.npz")
    with np.load("y.npz") as saved:
        assert_agree([saved["y"]], [x @ WEIGHTS])
