"""Operators against ONNX Runtime and NumPy, at sizes and values that the official node tests do not reach."""

import math
import os

import numpy as np
import pytest

import vkaccel
from scripts import operator_table
from tests.onnx.models import check, one_node, parsed, run
from tests.support import normal

SEEDS = range(int(os.environ.get("VKACCEL_TEST_SEEDS", "3")))


def any_bits(seed, dtype, count=600):
    """Of every magnitude, with the extremes among them."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, count, dtype) >> random.integers(0, limits.bits, count, dtype)
    values[random.choice(count, 8)] = [limits.min, limits.max] * 4
    return values


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32])
def test_wide_integers_keep_every_bit(device, dtype):
    a, b = any_bits(0, dtype), any_bits(1, dtype)
    b[(b == 0) | (b.astype(np.int64) == -1)] = 3
    for kind, expected in {
        "Sub": a - b,
        "Mul": a * b,
        "Div": (a - np.fmod(a, b)) // b,
        "Less": a < b,
        "Max": np.maximum(a, b),
    }.items():
        (result,) = run(*one_node(kind, [a, b], results=[expected.dtype]), device)
        np.testing.assert_array_equal(result, expected, strict=True, err_msg=kind)
    (floats,) = run(*one_node("Cast", [a], results=[np.float32], to=1), device)
    assert floats.tolist() == a.astype(np.float32).tolist()
    assert run(*one_node("ReduceMin", [a[a > 0]]), device)[0] == a[a > 0].min()


def test_floats_truncate_to_int64_and_fmod_is_exact(device):
    x = normal(0, 500) * 2 ** np.linspace(-5, 59, 500, dtype=np.float32)
    assert run(*one_node("Cast", [x], results=[np.int64], to=7), device)[0].tolist() == x.astype(np.int64).tolist()
    assert run(*one_node("Mod", [x, x[::-1]], fmod=1), device)[0].tolist() == np.fmod(x, x[::-1]).tolist()


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("Atan", np.arctan),
        ("Asin", np.arcsin),
        ("Acos", np.arccos),
        ("Sinh", np.sinh),
        ("Asinh", np.arcsinh),
        ("Acosh", np.arccosh),
        ("Atanh", np.arctanh),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
    ],
)
def test_functions_over_their_whole_range(device, kind, function):
    sizes = np.float32([0, 1, np.inf, np.nan, *np.geomspace(1e-30, 1e38, 400), *np.linspace(0, 3, 400), 89])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(*one_node(kind, [x]), device)[0], expected, rtol=2e-6, atol=1e-37)


def random_windows(seed):
    random = np.random.default_rng(seed)
    rank = int(random.choice([1, 2, 2, 3]))
    kernel, strides, dilations = (random.integers(1, most + 1, rank).tolist() for most in (3, 3, 1 + seed % 2))
    pads = [int(random.integers(taps)) for taps in kernel * 2]
    options = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    return random, random.integers(5, 12, rank).tolist(), options


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_convolutions(device, kind, seed):
    random, sizes, options = random_windows(seed)
    group, taken, each = random.integers(1, 4, 3).tolist()
    channels = (group * each, taken) if kind == "Conv" else (group * taken, each)
    weights, bias = normal(1, *channels, *options["kernel_shape"]), normal(2, group * each)
    check(device, *one_node(kind, [normal(0, 2, group * taken, *sizes)], [weights, bias], group=group, **options))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_pools(device, kind, seed):
    random, sizes, options = random_windows(seed + 100)
    options |= {"ceil_mode": int(random.integers(2))}
    options |= {"count_include_pad": int(random.integers(2))} if kind == "AveragePool" else {}
    check(device, *one_node(kind, [normal(0, 2, 5, *sizes)], **options))


@pytest.mark.parametrize("seed", SEEDS)
def test_resize(device, seed):
    random = np.random.default_rng(seed)
    options = {
        "mode": ["nearest", "linear", "cubic"][seed % 3],
        "coordinate_transformation_mode": random.choice(["half_pixel", "asymmetric", "align_corners"]).item(),
        "nearest_mode": random.choice(["floor", "round_prefer_floor"]).item(),
    }
    scales = np.float32([1, 1, *random.choice([0.5, 2, 4], 2)])
    check(device, *one_node("Resize", [normal(0, 1, 3, 14, 10)], [None, scales], **options))


@pytest.mark.parametrize(
    ("length", "k", "largest"), [(5003, 40, 1), (20_011, 33, 0), (30_001, 7, 1), (300, 300, 0), (1, 1, 1)]
)
def test_top_k_prefers_the_earlier_of_equal_values(device, length, k, largest):
    x = (normal(0, 3, length) * 100).round()
    check(device, *one_node("TopK", [x], [[k]], results=[None, np.int64], largest=largest))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("bhqd,bhkd->bhqk", [(2, 3, 5, 4), (2, 3, 6, 4)]), ("...ij,j,iik", [(2, 3, 4), (4,), (3, 3, 5)])],
)
def test_einsum(device, equation, shapes):
    operands = [normal(seed, *shape) for seed, shape in enumerate(shapes)]
    (result,) = run(*one_node("Einsum", operands, equation=equation), device)
    np.testing.assert_allclose(result, np.einsum(equation, *operands), atol=1e-5, strict=True)


def test_integer_products_with_zero_points_that_come_at_run_time(device):
    a, b = any_bits(0, np.uint8, 70 * 600).reshape(70, 600), any_bits(1, np.int8, 600 * 50).reshape(600, 50)
    operands = [a, b, np.uint8(255), b[0]]
    (result,) = run(*one_node("MatMulInteger", operands, results=[np.int32]), device)
    np.testing.assert_array_equal(result, (a.astype(int) - 255) @ (b.astype(int) - b[0]))


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**40) + 1])
def test_an_index_out_of_range_is_an_error_and_never_wraps(device, index):
    model, inputs = one_node("Gather", [normal(0, 5, 3), [1, -5]])
    program = vkaccel.load(model.SerializeToString(), device=device)
    with pytest.raises(vkaccel.InputError, match=f"index {index} is out of range; it must be from -5 to 4"):
        program.run(inputs | {"x1": [0, index]})
    np.testing.assert_array_equal(program.run(inputs)["y0"], inputs["x0"][[1, 0]])


def test_the_table_in_the_docs_is_current():
    assert operator_table.ONNX_PAGE.read_text("utf-8") == operator_table.onnx_page(), "run scripts.operator_table"


@pytest.mark.parametrize("scale", [0.6, 0.8, 1.2])
def test_nearest_resize_at_scales_that_fp32_rounds(device, scale):
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    check(device, *one_node("Resize", [normal(0, 1, 1, 20, 20)], [None, np.float32([1, 1, scale, scale])], **options))


def test_results_that_are_whole_come_out_exact(device):
    exponents, squares = np.arange(40, dtype=np.float32), np.arange(200, dtype=np.float32) ** 2
    assert run(*one_node("Pow", [np.float32(2), exponents]), device)[0].tolist() == (2**exponents).tolist()
    assert run(*one_node("Pow", [squares], [np.float32(0.5)]), device)[0].tolist() == list(range(200))
    assert run(*one_node("Pow", [squares, np.float32(0.5)]), device)[0].tolist() == list(range(200))
    large = np.int64([123456789**2 - 1, 123456789**2, 169, 0])
    assert run(*one_node("Pow", [large], [np.float32(0.5)]), device)[0].tolist() == [123456788, 123456789, 13, 0]
    assert run(*one_node("ReduceMean", [np.int32([10**9] * 3)]), device)[0] == 10**9
    white, options = np.full((1, 1, 25, 25), 255, np.uint8), {"mode": "cubic", "antialias": 1}
    assert (run(*one_node("Resize", [white], [None, None, [1, 1, 13, 17]], **options), device)[0] == 255).all()


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_shape": [2, 3], "strides": [2, 2]},
        {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [4, 2], "strides": [3, 2], "pads": [1, 0, 0, 1]},
        {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1},
    ],
)
def test_a_window_larger_than_its_input(device, kind, options):
    check(device, *one_node(kind, [normal(0, 2, 3, 1, 7)], **options))


def test_what_has_nothing_to_slide_over_is_refused():
    for model, _ in (
        one_node("Conv", [normal(0, 1, 1, 2)], [normal(1, 1, 1, 3)], strides=[2]),
        one_node("GlobalAveragePool", [normal(0, 1, 1, 0)]),
    ):
        with pytest.raises(vkaccel.InvalidGraphError, match=r"is larger than shape|nothing to pool"):
            vkaccel.load(model.SerializeToString())


def test_operators_that_differ_only_in_their_results_shapes_stay_apart(device):
    nodes = """y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)
        z = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]>(x, w)"""
    model = parsed(f"g (float[1, 32, 4, 4] x) => (float[] y, float[] z) {{ {nodes} }}", w=normal(0, 32, 32, 3, 3))
    check(device, model, {"x": normal(1, 1, 32, 4, 4)})


@pytest.mark.parametrize("kind", ["GroupNormalization", "MeanVarianceNormalization"])
def test_normalizing_about_a_large_mean(device, kind):
    x, grouped = normal(0, 2, 4, 16, 16) + np.float32(3000), kind == "GroupNormalization"
    settings, options = ([np.ones(4, x.dtype), np.zeros(4, x.dtype)], {"num_groups": 4}) if grouped else ([], {})
    axes = (2, 3) if grouped else (0, 2, 3)
    expected = (x - x.mean(axes, float, keepdims=True)) / x.std(axes, float, keepdims=True)
    (result,) = run(*one_node(kind, [x], settings, opset=21, **options), device)
    np.testing.assert_allclose(result, expected, atol=2e-3)


def test_batch_normalization_with_five_outputs_is_training(device):
    vectors = [abs(normal(seed, 3)) for seed in range(4)]
    check(device, *one_node("BatchNormalization", [normal(5, 4, 3, 6) * 3], vectors, results=[None] * 5, opset=12))


def test_integer_reductions_that_pass_through_floats_keep_their_digits(device):
    x = any_bits(0, np.int64, 600).reshape(-1, 3) >> 25
    x[:4] = [0, 0, 0], [123456789, 0, 0], [3 * 2**31, 2**33, 0], [3037000499, 77000, 0]
    (lengths,) = run(*one_node("ReduceL2", [x], [[1]], keepdims=0), device)
    assert lengths.tolist() == [math.isqrt(sum(term**2 for term in row)) for row in x.tolist()]
    check(device, *one_node("ReduceL2", [np.int32([[2**31 - 1] * 2, [2**30 + 1, 3]])], [[1]]))
    check(device, *one_node("ReduceLogSumExp", [np.int64([[123456789] * 3, [-5] * 3, [-9, -900, -900]])], [[1]]))
