"""Files from another project's serializer, through the API and the command line, in every memory domain."""

import json

import numpy as np
import pytest

import vkaccel
from tests import reference
from tests.random_graphs import random_values
from tests.support import normal, optimized, run_guarded, shared
from vkaccel.cli import main
from vkaccel.diagnostics.oracles import matmul_error
from vkaccel.formats import read_model
from vkaccel.lowering import lower
from vkaccel.passes import prepare

# Signalling and quiet NaNs with payloads, -0, a subnormal, infinities and ordinary numbers.
EDGES = np.array([0x7F800001, 0xFFC12345, 0x80000000, 1, 0x7F800000, 0xFF800000, 0x3F800000, 0x7F7FFFFF], np.uint32)


@pytest.fixture(params=["identity-fp32", "identity-edges-fp32", "matmul-fp32"])
def case(request, device):
    path = shared(f"corpus/{request.param}-v1.0.0.tosa")
    program = vkaccel.load(path, device=device)
    if request.param == "matmul-fp32":
        inputs = {spec.name: normal(seed, *spec.shape) for seed, spec in enumerate(program.inputs)}
        return path, program, inputs, lambda result: matmul_error(result, *inputs.values()) < 1
    (spec,) = program.inputs
    x = np.resize(EDGES, spec.shape).view(np.float32)
    return path, program, {spec.name: x}, lambda result: (result.shape, result.tobytes()) == (x.shape, x.tobytes())


@pytest.fixture(params=[None, "device", "shared", "host"])
def memory(request, device):
    if request.param not in (None, *device.memory_domains):
        pytest.skip(f"the device has no {request.param} memory")
    return request.param


def test_api(device, case, memory):
    _, program, inputs, is_right = case
    (output,) = program.outputs
    if memory is None:
        assert is_right(program.run(inputs)[output.name])
        return
    target = device.tensor(np.full(output.shape, 123, output.dtype), memory)
    job = program.submit({name: device.tensor(x, memory) for name, x in inputs.items()}, out={output.name: target})
    assert job.result()[output.name] is target
    assert is_right(target.numpy())


def test_command_line(device, case, memory, tmp_path):
    path, program, inputs, is_right = case
    arguments = ["run", str(path), "--device", str(device.info.index), "--output", str(tmp_path / "out.npz")]
    for number, (name, x) in enumerate(inputs.items()):
        np.save(tmp_path / f"{number}.npy", x)
        arguments += ["--input", f"{name}={tmp_path / f'{number}.npy'}"]
    assert main(arguments + (["--memory", memory] if memory else [])) == 0
    with np.load(tmp_path / "out.npz") as saved:
        assert is_right(saved[program.outputs[0].name])


def test_the_whole_corpus_matches_the_reference_model(device):
    paths, random = sorted(shared("corpus").glob("*.tosa")), np.random.default_rng(0)
    assert len(paths) == 49
    for path in paths:
        program = vkaccel.load(path, device=device)
        positive = path.name.startswith("pow")
        inputs = {spec.name: random_values(random, *spec[1:], positive) for spec in program.inputs}
        reference.assert_agrees(program.run(inputs), path, inputs, program.outputs)


@pytest.mark.large
@pytest.mark.parametrize("name", ["resnet18_int8", "face_detection", "hand_landmark"])
def test_networks_match_the_reference_model(device, limits, name):
    folder = shared(f"models/{name}")
    files = json.loads((folder / "desc.json").read_text())
    plan = lower(optimized(prepare(read_model(folder / "model.tosa")), device), limits)
    inputs = {name: np.load(folder / file) for name, file in zip(files["ifm_name"], files["ifm_file"], strict=True)}
    results = run_guarded(device, plan, inputs)
    for output, file in zip(files["ofm_name"], files["ofm_file"], strict=True):
        expected = np.load(folder / file)
        tolerance = 1e-4 * np.abs(expected).max() if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(results[output], expected, rtol=0, atol=tolerance)
