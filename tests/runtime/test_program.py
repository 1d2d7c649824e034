import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import vkaccel
from tests.support import identity_graph, matmul_graph, normal
from vkaccel import InputError

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.fixture
def program(device):
    return vkaccel.load(identity_graph(2, 3), device=device)


def test_specs(program):
    assert program.inputs == (vkaccel.TensorSpec("x", (2, 3), np.dtype(np.float32)),)
    assert program.outputs == (vkaccel.TensorSpec("y", (2, 3), np.dtype(np.float32)),)


@pytest.mark.parametrize(
    "x",
    [
        np.repeat(X, 2, axis=1)[:, ::2],
        np.asfortranarray(X),
        X.astype(">f4"),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.tolist(),
        X.astype(int).tolist(),
        X.astype(np.uint8),
        X.astype(ml_dtypes.bfloat16),
        np.ma.masked_array(X),
        OnlyDLPack(),
    ],
)
def test_inputs_as_users_hold_them(program, x):
    result = program.run({"x": x})["y"]
    assert result.dtype == np.float32
    assert np.array_equal(result, X)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": X}, r"no input 'z', input 'x' is missing; the program takes 'x' \(float32 \[2, 3\]\)"),
        ({}, "input 'x' is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        (X, "dict by name, not ndarray"),
        ({"x": X.T}, r"input 'x' has shape \[3, 2\]; pass shape \[2, 3\]"),
        ({"x": 1.0}, r"has shape \[\]"),
        ({"x": X.astype(complex)}, "holds complex128 values; pass an array of real numbers"),
        ({"x": X.astype(float) * 1e300}, r"is float64, and its value 1e\+300 does not fit float32; pass float32"),
        ({"x": [[1, 2, 3], [4]]}, "cannot be read as an array"),
        ({"x": None}, "holds object values"),
    ],
)
def test_bad_inputs_are_named_and_the_program_goes_on(program, inputs, message):
    with pytest.raises(InputError, match=message):
        program.run(inputs)
    assert np.array_equal(program.run({"x": X})["y"], X)


def test_results_belong_to_the_caller(program):
    x = X.copy()
    job = program.submit({"x": x})
    x[:] = -1
    first = job.result()["y"]
    program.run({"x": x})
    program.close()
    assert first.flags.owndata and first.flags.writeable
    assert np.array_equal(first, X)


def test_bad_tensors_are_named(program, device, own_device):
    good, closed = device.tensor(X), device.tensor(X)
    closed.close()
    for inputs, out, message in [
        ({"x": own_device.tensor(X)}, None, "another Device"),
        ({"x": device.tensor(X.T)}, None, "must match"),
        ({"x": device.tensor(X.astype(np.int32))}, None, "must match"),
        ({"x": closed}, None, "input 'x' is closed"),
        ({"x": good}, {"y": good}, "also an input"),
        ({"x": good}, {"z": good}, "no output 'z'"),
        ({"x": good}, {"y": X}, "pass a Tensor"),
        ({"x": good}, good, "out is a dict"),
    ]:
        with pytest.raises(InputError, match=message):
            program.submit(inputs, out)


def test_one_tensor_may_be_two_inputs(device):
    a = device.tensor(np.full((1, 2, 2), 3, np.float32))
    assert (vkaccel.load(matmul_graph(1, 2, 2, 2), device=device).run({"a": a, "b": a})["y"] == 18).all()


def test_constants_freeze_inputs_at_load(device):
    b = np.ones((1, 3, 2), np.float32)
    program = vkaccel.load(matmul_graph(1, 2, 3, 2), device=device, constants={"b": b})
    b[:] = 0
    assert [spec.name for spec in program.inputs] == ["a"]
    assert program.run({"a": X[None]})["y"].tolist() == [[[3, 3], [12, 12]]]
    assert vkaccel.load(identity_graph(2, 3), device=device, constants={"x": X}).run()["y"].tolist() == X.tolist()


@pytest.mark.parametrize(
    ("constants", "message"), [({"c": X}, "not an input"), ({"x": X.T}, "constant 'x' has shape"), ([X], "is a dict")]
)
def test_bad_constants(constants, message):
    with pytest.raises(InputError, match=message):
        vkaccel.load(identity_graph(2, 3), constants=constants)


def test_two_shapes_never_share_a_pipeline_wrongly(device):
    shapes = [(1, 12, 20, 16), (1, 20, 12, 16), (1, 12, 16, 20), (2, 12, 20, 16)]
    programs = [vkaccel.load(matmul_graph(*shape), device=device) for shape in shapes]
    for (batch, m, k, n), program in [*zip(shapes, programs, strict=True)] * 2:
        a, b = normal(0, batch, m, k), normal(1, batch, k, n)
        np.testing.assert_allclose(program.run({"a": a, "b": b})["y"], a @ b, atol=1e-4)


def test_loads_share_a_device_and_reopen_it_once_closed(selector):
    first, second = (vkaccel.load(identity_graph(2, 3)) for _ in range(2))
    assert first.device is second.device
    first.device.close()
    assert np.array_equal(vkaccel.load(identity_graph(2, 3)).run({"x": X})["y"], X)


def test_kernel_class_can_be_forced(selector, monkeypatch):
    monkeypatch.setenv("VKACCEL_KERNELS", "gpu")
    assert vkaccel.Device().limits.kernel_class == "gpu"
    monkeypatch.setenv("VKACCEL_KERNELS", "fast")
    with pytest.raises(InputError, match="'cpu', 'gpu' or"):
        vkaccel.Device()


def test_bad_tensor_arguments(device):
    for call, message in [
        (lambda: device.tensor(X, "gpu"), "no 'gpu' memory"),
        (lambda: device.empty((2, -1), np.float32), "negative"),
        (lambda: device.empty((2.5,), np.float32), "sequence of integers"),
        (lambda: device.empty(2, np.complex64), "cannot hold complex64"),
        (lambda: device.empty(2, "decimal"), "not a dtype"),
        (lambda: device.tensor(X).write(X[0]), "pass shape"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(vkaccel.OutOfMemoryError, match="the limit is"):
        device.empty(2**40, np.float32)
    assert device.tensor([0.5]).dtype == np.float32


def test_the_host_keeps_no_copy_of_the_weights(device, tmp_path):
    builder = vkaccel.GraphBuilder()
    weights = builder.cast(builder.constant(np.ones((1, 1000, 1000), np.float16)), dtype=np.float32)
    builder.variable("state", np.ones(3))
    builder.build(builder.matmul(builder.input("x", (1, 9, 1000)), weights)).save(tmp_path / "m.tosa")
    tracemalloc.start()
    with vkaccel.load(tmp_path / "m.tosa", device=device):
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500_000 < 4_000_000 < peak


def test_progress_is_reported_for_each_new_kernel(own_device):
    builder, calls = vkaccel.GraphBuilder(), []
    x = builder.input("x", (8,))
    graph = builder.build(builder.exp(x), builder.abs(x))
    vkaccel.load(graph, device=own_device, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 2), (2, 2)]
