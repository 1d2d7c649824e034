import json
from pathlib import Path

import numpy as np
import pytest

import vkaccel
from tests.support import matmul_graph, normal
from vkaccel.cli import main
from vkaccel.diagnostics import selftest

A, B = normal(0, 1, 2, 3), normal(1, 1, 3, 4)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    matmul_graph(1, 2, 3, 4).save("m.tosa")
    np.save("a.npy", A)
    np.save("b.npy", B.astype(">f8", order="F"))
    return lambda *arguments: (main(arguments), *capsys.readouterr())


def test_devices(cli, device):
    status, out, err = cli("devices", "--json")
    assert (status, json.loads(out)[device.info.index]["uuid"]) == (0, device.info.uuid)
    assert ("only a CPU Vulkan driver" in err) == all(info.kind == "cpu" for info in vkaccel.devices())
    assert device.info.name in cli("devices")[1]


def test_inspect(cli):
    report = json.loads(cli("inspect", "m.tosa", "--json")[1])
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": [1, 2, 4]}]
    assert (report["operators"], report["unsupported"]) == ({"MATMUL": 1}, None)
    assert "Supported: yes" in cli("inspect", "m.tosa")[1]


def test_run(cli, selector):
    status, out, _ = cli(
        "run", "m.tosa", "--input", "a=a.npy", "--constant", "b=b.npy", "--strict", "--output", "o.npz", "--json"
    )
    with np.load("o.npz") as saved:
        np.testing.assert_allclose(saved["y"], A @ B, atol=1e-6)
        assert (status, np.float32(json.loads(out)["outputs"][0]["max"])) == (0, saved["y"].max())


@pytest.mark.parametrize("options", [(), ("--memory", "host", "--input", "a=a.npy")])
def test_bench(cli, selector, options):
    report = json.loads(cli("bench", "m.tosa", "--seconds", "0", "--json", *options)[1])
    assert report["runs"] == 3
    assert 0 < report["fastest_seconds"] <= report["median_seconds"]
    assert "Median" in cli("bench", "m.tosa", "--seconds", "0", *options)[1]


@pytest.mark.parametrize("options", [["in.npz"], ["a=in.npz", "b=alone.npz"], ["in order.npz"]])
def test_run_takes_npz_files(cli, selector, options):
    np.savez_compressed("in.npz", a=A, b=B, notes={"unused": None})
    np.savez("in order.npz", A, B)
    np.savez("alone.npz", B)
    assert cli("run", "m.tosa", *(f"--input={option}" for option in options), "--output", "o.npy")[0] == 0
    np.testing.assert_allclose(np.load("o.npy"), A @ B, atol=1e-5)


def test_selftest_fails_when_a_kernel_writes_nothing(cli, selector, monkeypatch):
    first_case = next(selftest.cases())
    monkeypatch.setattr(selftest, "cases", lambda: [first_case])
    status, out, _ = cli("selftest", "--json")
    assert (status, json.loads(out)["passed"]) == (0, True)
    monkeypatch.setattr("vkaccel.native.api.vk.vkCmdDispatch", lambda *_: None)
    status, out, _ = cli("selftest")
    assert status == 1
    assert "FAILED: IDENTITY" in out


def test_names_stay_text(cli, selector):
    builder = vkaccel.GraphBuilder()
    x = builder.input("[red]a=b\x1b[2J", A.shape)
    builder.build(*(builder.identity(x, name=name) for name in ("file", "../up", "[/]"))).save("odd.tosa")
    for arguments in (("inspect", "odd.tosa"), ("run", "odd.tosa", "--input", f"{x.name}=a.npy", "--output", "o.npz")):
        status, out, _ = cli(*arguments)
        assert status == 0 and "[/]" in out and "\x1b" not in out
    with np.load("o.npz") as saved:
        assert list(saved) == ["file", "../up", "[/]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Missing argument"),
        (["fly"], "No such command"),
        (["run", "m.tosa", "--fast"], "No such option"),
        (["run", "none.tosa"], "No such file"),
        (["inspect", "a.npy"], "not an ONNX or TOSA model"),
        (["run", "m.tosa"], "input 'a' is missing"),
        (["run", "m.tosa", "--input", "a.npy"], "an unnamed array"),
        (["run", "m.tosa", "--input", "c=a.npy"], "the inputs are 'a'"),
        (["run", "m.tosa", "--input", "a=a.npy", "--input", "a=a.npy"], "twice"),
        (["run", "m.tosa", "--input", "a=none.npy"], "No such file"),
        (["run", "m.tosa", "--input", "a=m.tosa"], "numpy.save"),
        (["run", "m.tosa", "--input", "a=pickled.npy"], "numpy.save"),
        (["run", "m.tosa", "--input", "a=b.npy", "--input", "b=b.npy"], "pass shape [1, 2, 3]"),
        (["run", "m.tosa", "--input", "a=a.npy", "--input", "b=b.npy", "--output", "none/o.npz"], "cannot write"),
        (["run", "m.tosa", "--input", "pickled.npz"], "Python objects"),
        (["run", "m.tosa", "--input", "a=a.npy", "--output", "./a.npy"], "would overwrite an input"),
        (["run", "/dev/zero"], "a device, not a file"),
        (["bench", "m.tosa", "--device", "abacus"], "no device matches"),
        (["bench", "m.tosa", "--memory", "tape"], "no 'tape' memory"),
        (["bench", "m.tosa", "--seconds", "soon"], "--seconds"),
    ],
)
def test_a_mistake_is_one_line(cli, selector, arguments, message):
    np.save("pickled.npy", np.array([Path()]), allow_pickle=True)
    np.savez("pickled.npz", a=np.array([Path()]))
    status, out, err = cli(*arguments)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


def test_inspect_shows_the_plan_and_bench_profiles_it(cli, selector, tmp_path):
    builder, name = vkaccel.GraphBuilder(), '[red]"y"\x1b'
    product = builder.matmul(builder.input("x", (1, 64, 64)), np.ones((1, 64, 64)))
    builder.build(builder.tanh(product, name=name)).save(tmp_path / "fused.tosa")
    plan = json.loads(cli("inspect", "fused.tosa", "--json")[1])["plan"]
    assert [(step["operators"], step["result"]) for step in plan["steps"]] == [(["MATMUL", "TANH"], name)]
    assert plan["weight_bytes"] >= 64 * 64 * 4

    status, out, _ = cli("bench", "fused.tosa", "--seconds", "0", "--trace", "trace.json")
    assert status == 0 and "MATMUL+TANH" in out and "GFLOP/s" in out and '[red]"y"\\x1b' in out
    (event,) = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (event["ph"], event["args"]["result"], event["args"]["flops"]) == ("X", name, 2 * 64**3)
    assert 0 < event["dur"] < 10**7
    assert "overwrite the model" in cli("bench", "fused.tosa", "--trace", "fused.tosa")[2]
