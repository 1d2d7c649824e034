"""Results that must hold on the device as it is, and with its built-ins as wrong as Vulkan allows."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import vkaccel
from tests.hardware import test_functions as functions
from tests.hardware.test_functions import TINY, assert_same_bits, every_value
from tests.inexact import inexact
from tests.lowering.devices import RDNA
from tests.onnx.models import one_node, oracle, parsed, run
from tests.support import matmul_graph, normal, unshared_device
from vkaccel.graph.dtypes import FP16
from vkaccel.lowering import lower
from vkaccel.passes import prepare
from vkaccel.spirv import Module, codes

EDGES = np.float32([0, TINY, 1.5 * TINY, 0.5, 1, 3, 2.0**126, 1.5 * 2.0**127, np.finfo(np.float32).max, np.inf, np.nan])
MEAN_SQUARE = "p = Mul(x, x) m = ReduceMean(p, last) v = Add(m, epsilon) s = Sqrt(v)"

HOT_PATHS = {
    "softmax": "y = Softmax(x)",
    "LayerNorm": "y = LayerNormalization(x, ones)",
    "RMSNorm by a quotient": f"{MEAN_SQUARE} y = Div(x, s)",
    "RMSNorm by a reciprocal": f"{MEAN_SQUARE} r = Reciprocal(s) y = Mul(x, r)",
    "GELU": "q = Div(x, root) e = Erf(q) y = Mul(x, e)",
}


@pytest.fixture(scope="module", params=[0, -1])
def direction(request):
    """The sign of the errors that are planted, or 0 for the device as it is."""
    return request.param


def with_errors(*directions):
    return pytest.mark.parametrize("direction", directions, indirect=True)


@pytest.fixture(scope="module")
def device(selector, direction):
    code = Module.code
    with (
        mock.patch.object(
            Module, "code", lambda module: inexact(code(module), direction) if direction else code(module)
        ),
        unshared_device(selector) as opened,
    ):
        if direction and not opened.limits.exact_division:
            pytest.skip("the device's own errors would add to the planted ones")
        if direction:
            opened.limits = replace(opened.limits, exact_division=False, half_subnormals=False)
        yield opened


def random_normals(seed, count=200_000):
    random = np.random.default_rng(seed)
    return (random.integers(1 << 23, 255 << 23, count) | random.integers(0, 2, count) << 31).astype("u4").view("f4")


def assert_rounded_to_nearest(device, kind, function, *operands):
    (result,) = run(*one_node(kind, operands), device)
    with np.errstate(all="ignore"):
        expected, exact = function(*operands), function(*(x.astype(np.float64) for x in operands))
    flushed = (np.abs(exact) < TINY) & (result == 0)
    assert_same_bits(result, np.where(flushed, np.copysign(np.float32(0), expected), expected))


@with_errors(0, -1, 1)
def test_quotients(device):
    edges, whole = np.concatenate([EDGES, -EDGES]), np.arange(1, 300, dtype=np.float32)
    divisors = np.random.default_rng(0).integers(2**22, 2**23, 20_000) * 2 + 1
    # Times 2^24, each leaves the remainder that is nearest to half of its divisor.
    near_ties = [(each + side) // 2 * pow(2, -24, each) % each for each in divisors.tolist() for side in (-1, 1)]
    pairs = [
        (random_normals(0), random_normals(1)),
        (edges[:, None], edges),
        (whole[:, None] * whole / 2, whole),
        (np.float32(near_ties), np.float32(divisors.repeat(2))),
    ]
    x, y = np.concatenate([np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs], axis=1)
    assert_rounded_to_nearest(device, "Div", np.divide, x, y)


@pytest.mark.parametrize(("kind", "function"), [("Sqrt", np.sqrt), ("Reciprocal", np.reciprocal)])
@with_errors(0, -1, 1)
def test_roots_and_reciprocals(device, kind, function):
    around_powers = (np.arange(126, 130)[:, None] * 2**23 + np.arange(-99, 99)).astype("u4").view("f4").ravel()
    x = np.concatenate([random_normals(2), EDGES, -EDGES, around_powers, np.arange(4096, dtype=np.float32) ** 2])
    assert_rounded_to_nearest(device, kind, function, x)


def test_quantization_at_ties(device):
    scales = np.random.default_rng(0).uniform(0.01, 1, 64).astype(np.float32)
    x = np.arange(-100.5, 100, dtype=np.float32)[:, None] * scales
    (result,) = run(*one_node("QuantizeLinear", [x], [scales, np.zeros(64, np.int8)], [np.int8]), device)
    assert np.array_equal(result, np.rint(x / scales))


def test_the_mean_of_equal_values_is_that_value(device):
    x = np.arange(1, 65, dtype=np.float32).reshape(1, 64, 1, 1).repeat(41, 3)
    assert np.array_equal(run(*one_node("AveragePool", [x], kernel_shape=[1, 7]), device)[0], x[..., 6:])
    centred = parsed("g (float[1,64,1,41] x) => (float y) { m = ReduceMean(x, last) y = Sub(x, m) }", last=[-1])
    assert not run(centred, {"x": x}, device)[0].any()


def test_resize_copies_the_pixels_that_it_lands_on(device):
    builder, x = vkaccel.GraphBuilder(), normal(0, 1, 3, 3, 4)
    y = builder.resize(builder.input("x", x.shape), [41, 1, 41, 1], [0, 0], [0, 0], mode="BILINEAR", name="y")
    assert np.array_equal(vkaccel.load(builder.build(y), device=device).run({"x": x})["y"][:, ::41, ::41], x)


def test_fp16_subnormals_are_kept(device):
    halves = every_value(FP16)
    assert_same_bits(functions.run(device, "CAST", halves, dtype=np.float32), halves)
    a, b = halves[:1024].reshape(1, 32, 32), np.eye(32, dtype=FP16)[None]
    program = vkaccel.load(matmul_graph(1, 32, 32, 32, FP16), device=device)
    assert np.array_equal(program.run({"a": a, "b": b})["y"], a)


@with_errors(-1)
@pytest.mark.parametrize("operator", ["LOG", "TANH", "SIGMOID"])
def test_functions_that_divide_keep_their_accuracy(device, operator):
    functions.test_accuracy_over_the_whole_range(device, operator)


@with_errors(1)
def test_sigmoid_ends_at_one(device):
    assert (functions.run(device, "SIGMOID", np.float32([20, 100, np.inf])) == 1).all()


@with_errors(1)
def test_attention_does_not_drift_along_the_keys(device):
    """Equal weights average each bit of a key's number to a half, unless earlier tiles or shards count for more."""
    keys = 2**16
    q, k = np.zeros((1, 1, 1, 4), np.float32), np.zeros((1, 1, keys, 4), np.float32)
    v = np.float32(np.arange(keys)[:, None] >> np.arange(16) & 1)[None, None]
    np.testing.assert_allclose(vkaccel.attention(q, k, v, device=device), 0.5, rtol=5e-7)


@with_errors(-1)
@pytest.mark.parametrize("name", HOT_PATHS)
def test_hot_paths_are_accurate_without_a_corrected_division_for_each_element(device, name):
    x, constants = normal(0, 64, 41), {"epsilon": 1e-5, "root": 2**0.5, "ones": np.ones(41)}
    constants = {key: np.float32(value) for key, value in constants.items()}
    model = parsed(f"g (float[64,41] x) => (float[64,41] y) {{ {HOT_PATHS[name]} }}", last=[-1], **constants)
    program = vkaccel.load(model.SerializeToString(), device=device)
    np.testing.assert_allclose(program.run({"x": x})["y"], oracle(model, {"x": x})[0], rtol=1e-6, atol=1e-6)
    (dispatch,) = program._open_state().plans.choose((x.shape,), {})[0].plan.dispatches
    opcodes = {word & 0xFF for key, word in dispatch.kernel.constants if key.startswith("STEP_")}
    corrected = {codes()[f"OP_{opcode}"] for opcode in ("FLOAT_DIV", "RECIPROCAL", "SQRT")}
    assert not opcodes & corrected


@with_errors(-1, 1)
def test_the_planted_errors_show_without_the_corrections(device, direction, monkeypatch):
    monkeypatch.setattr(device, "limits", replace(device.limits, exact_division=True, half_subnormals=True))
    x = np.float32([41, 49])
    assert np.sign(run(*one_node("Div", [x, x]), device)[0][0] - 1) == direction
    assert np.sign(run(*one_node("Sqrt", [x]), device)[0][1] - 7) == direction
    assert functions.run(device, "CAST", np.float16([1e-6]), dtype=np.float32) == 0


@pytest.mark.parametrize("kept", [True, False])
def test_cooperative_matrices_take_fp16_only_where_its_subnormals_are_kept(kept):
    plan = lower(prepare(matmul_graph(1, 512, 512, 512, FP16)), replace(RDNA, half_subnormals=kept))
    assert any(dispatch.kernel.module.name.startswith("matmul_halves") for dispatch in plan.dispatches) == kept
