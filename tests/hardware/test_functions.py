"""Scalar functions and casts over their whole range, against float64. Limits here are far tighter than TOSA's."""

import math

import numpy as np
import pytest

import vkaccel
from tests.onnx.models import one_node
from tests.onnx.models import run as run_onnx
from vkaccel.graph import dtypes as t

TINY = float(np.finfo(np.float32).tiny)
# Each with the error allowed, in units in the last place.
FUNCTIONS = {
    "EXP": (np.exp, 2),
    "LOG": (np.log, 2),
    "SIN": (np.sin, 3),
    "COS": (np.cos, 3),
    "TANH": (np.tanh, 3),
    "SIGMOID": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "ERF": (np.vectorize(math.erf), 3),
    "RECIPROCAL": (np.reciprocal, 1),
    "RSQRT": (lambda x: 1 / np.sqrt(x), 2),
    "CEIL": (np.ceil, 0),
    "FLOOR": (np.floor, 0),
    "ABS": (np.abs, 0),
    "NEGATE": (np.negative, 0),
}
BASES = np.float32([-np.inf, -3, -1, -0.5, -0.0, 0, 0.5, 1, 7, np.inf, np.nan])
EXPONENTS = np.float32([-np.inf, -3, -2.5, -2, -0.0, 0, 0.5, 1, 2, 3, np.inf, np.nan])


def run(device, operator, *arrays, **attributes):
    builder = vkaccel.GraphBuilder()
    inputs = {f"x{number}": array for number, array in enumerate(arrays)}
    result = builder.operator(
        operator, *(builder.input(name, x.shape, x.dtype) for name, x in inputs.items()), **attributes
    )
    return vkaccel.load(builder.build(result), device=device).run(inputs)[result.name]


def assert_same_bits(result, expected):
    """But for which NaN it is."""
    with np.errstate(invalid="ignore"):
        found, wanted = (np.where(np.isnan(x), np.nan, x.astype(np.float64)).view(np.int64) for x in (result, expected))
    assert np.array_equal(found, wanted), (result[found != wanted][:5], expected[found != wanted][:5])


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(t.unsigned(dtype)).view(dtype)


def sweep():
    random = np.random.default_rng(0)
    bits = random.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    near = [random.uniform(-limit, limit, 50_000) for limit in (2, 12, 110)]
    x = np.concatenate([bits[np.isfinite(bits)], *near, np.arange(1, 999) * np.pi / 2, [3e8, 1e-5]], dtype=np.float32)
    return x[np.abs(x) >= TINY]  # a device may flush subnormals


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_accuracy_over_the_whole_range(device, operator):
    (function, allowed), x = FUNCTIONS[operator], sweep()
    result = run(device, operator, x)
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64))
        nearest = expected.astype(np.float32)
        ordinary = np.isfinite(nearest) & (np.abs(expected) >= 2 * TINY)
        assert (np.abs(result - expected) / np.spacing(np.abs(nearest)))[ordinary].max() <= allowed
    np.testing.assert_allclose(result[~ordinary], nearest[~ordinary], rtol=0, atol=2 * TINY)


@pytest.mark.parametrize("dtype", [t.FP32, t.FP16, t.BF16], ids=str)
def test_zeros_keep_their_sign_and_infinities_and_nan_their_meaning(device, dtype):
    builder, x = vkaccel.GraphBuilder(), np.array([0.0, -0.0, np.inf, -np.inf, np.nan])
    operand = builder.input("x", x.shape, dtype)
    graph = builder.build(*(builder.operator(name, operand, name=name) for name in FUNCTIONS))
    for name, result in vkaccel.load(graph, device=device).run({"x": x}).items():
        with np.errstate(all="ignore"):
            assert_same_bits(result, FUNCTIONS[name][0](x))


@pytest.mark.parametrize(("operator", "function"), [("ADD", np.add), ("SUB", np.subtract), ("MUL", np.multiply)])
@pytest.mark.parametrize("dtype", [t.FP32, t.FP16], ids=str)
def test_the_sign_of_zero_in_arithmetic(device, operator, function, dtype):
    x = np.array([0.0, -0.0, 1, -1, np.inf], dtype)
    with np.errstate(invalid="ignore"):
        assert_same_bits(run(device, operator, x[:, None], x[None]), function(x[:, None], x[None]))


def test_rounding_to_zero_keeps_the_sign(device):
    x = np.float32([-0.25, 0.25])
    assert_same_bits(run(device, "CEIL", x), np.float32([-0.0, 1]))
    assert_same_bits(run(device, "FLOOR", x), np.float32([-1, 0.0]))


def assert_power_as_in_c(result, x, y):
    with np.errstate(all="ignore"):
        expected = np.power(*(each.astype(np.float64, order="C") for each in np.broadcast_arrays(x, y)))
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


def test_pow_is_as_in_c(device):
    x, y = BASES[:, None], EXPONENTS[None]
    assert_power_as_in_c(run(device, "POW", x, y), x, y)
    assert_power_as_in_c(run_onnx(*one_node("Pow", [x, y]), device)[0], x, y)


@pytest.mark.parametrize("exponent", [-2.5, 0.5, 5])
def test_pow_with_a_constant_exponent_is_as_in_c(device, exponent):
    y = np.float32(exponent)
    assert_power_as_in_c(run_onnx(*one_node("Pow", [BASES], [y]), device)[0], BASES, y)
    assert_power_as_in_c(run_onnx(*one_node("Pow", [], [BASES, y], [np.float32]), device)[0], BASES, y)


def test_integer_division_by_minus_one_wraps(device):
    x, y = np.int32([-(2**31), 7, -7, -7]), np.int32([-1, -1, -1, 2])
    assert run(device, "INTDIV", x, y).tolist() == [-(2**31), -7, 7, -3]


@pytest.mark.parametrize("dtype", [t.FP16, t.BF16, t.FP8E4M3, t.FP8E5M2], ids=str)
def test_casts_between_floats_are_exact_or_round_to_even(device, dtype):
    narrow = every_value(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        kept = ~((wide != 0) & (np.abs(wide) < TINY))  # BF16's subnormals are FP32's, which may be flushed
        assert_same_bits(run(device, "CAST", narrow, dtype=np.float32)[kept], wide[kept])
        ties = (wide[:-1] / 2 + wide[1:] / 2)[kept[:-1]]
        x = np.concatenate([wide[kept], ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties), sweep()])
        assert_same_bits(run(device, "CAST", x, dtype=dtype), x.astype(dtype))


def test_casts_to_integers_round_to_even_and_saturate(device):
    x = np.float32([0.5, 1.5, -2.5, 126.5, 127.5, -129, 2**31 - 128, 2**31, -(2**31), 1e30, -np.inf])
    for dtype in (np.int8, np.int32):
        expected = np.rint(x.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        assert run(device, "CAST", x, dtype=dtype).tolist() == expected.tolist()


def test_an_integer_is_rounded_once_on_its_way_to_bf16(device):
    just_over_a_tie = np.int32([2**30 + 2**22 + 1, -(2**30) - 2**22 - 1])
    assert run(device, "CAST", just_over_a_tie, dtype=t.BF16).tolist() == [2**30 + 2**23, -(2**30) - 2**23]


@pytest.mark.parametrize("dtype", [t.FP16, t.FP8E4M3, t.FP32], ids=str)
def test_layout_operators_keep_every_bit(device, dtype):
    bits = np.random.default_rng(0).integers(0, 256**dtype.itemsize, (67, 99), t.unsigned(dtype))
    assert run(device, "TRANSPOSE", bits.view(dtype), perms=(1, 0)).tobytes() == bits.T.tobytes()
    assert run(device, "REVERSE", bits.view(dtype), axis=1).tobytes() == bits[:, ::-1].tobytes()
