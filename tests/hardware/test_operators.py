"""Random uses of every family against the reference model, in both classes of kernels, whole and split."""

import os
from dataclasses import replace

import numpy as np
import pytest

import vkaccel
from tests.random_graphs import FAMILIES, random_use
from tests.reference import assert_agrees
from tests.support import TIGHT_BUDGETS, normal, optimized, run_guarded
from vkaccel.lowering import lower
from vkaccel.passes import prepare

SEEDS = range(int(os.environ.get("VKACCEL_TEST_SEEDS", "5")))
# A convolution's smallest part still spans several rows of its input.
BUDGETS = [{}, *(TIGHT_BUDGETS | {"range": {"max_buffer_range": 2**14, "max_texels": 2**10}}).values()]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_uses(device, limits, family, seed):
    graph, inputs = random_use(family, seed + 1000 * (limits.kernel_class == "gpu"))
    plan = lower(prepare(graph), replace(limits, **BUDGETS[seed % len(BUDGETS)]))
    assert_agrees(run_guarded(device, plan, inputs), graph, inputs, graph.outputs)


def run(device, limits, operator, *arrays, **attributes):
    builder = vkaccel.GraphBuilder()
    inputs = {f"x{number}": array for number, array in enumerate(arrays)}
    result = builder.operator(
        operator, *(builder.input(name, x.shape, x.dtype) for name, x in inputs.items()), **attributes
    )
    return run_guarded(device, lower(prepare(builder.build(result)), limits), inputs)[result.name]


@pytest.mark.large
def test_reductions_over_millions_of_elements(device, limits):
    x = np.random.default_rng(0).integers(-99, 100, 9_000_001, np.int32)
    x[[8_000_000, 8_500_000]] = 100
    assert run(device, limits, "REDUCE_SUM", x, axis=0) == x.sum()
    assert run(device, limits, "ARGMAX", x.astype(np.int8), axis=0) == 8_000_000


@pytest.mark.large
def test_tensors_past_the_buffer_range(device):
    x = np.arange(6001 * 6003, dtype=np.int32).reshape(6001, 6003)
    assert np.array_equal(run(device, device.limits, "TRANSPOSE", x, perms=(1, 0)), x.T)
    assert np.array_equal(run(device, device.limits, "SUB", x, x[:1]), x - x[:1])
    indices = np.array([[6000, 0, 3000, 5999]], np.int32)
    assert np.array_equal(run(device, device.limits, "GATHER", x[None], indices)[0], x[indices[0]])


@pytest.mark.parametrize("height", [256, 257], ids=["global", "sliding"])
def test_a_large_fp16_pool_does_not_overflow_or_stop_early(device, limits, height):
    x = (800 + normal(0, 1, height, 256, 4)).astype(np.float16)
    x[:, -40:] = 700
    result = run(device, limits, "AVG_POOL2D", x, kernel=(256, 256))
    np.testing.assert_allclose(result[0, -1, 0], x[0, -256:].mean((0, 1), np.float64), rtol=1e-3)


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 128), (np.uint8, 255), (np.uint16, 32768)])
def test_unsigned_zero_points_are_not_sign_extended(device, side, dtype, zero_point):
    signed = np.dtype(dtype.__name__[1:])
    stored = np.linspace(0, np.iinfo(dtype).max, 256).astype(dtype)
    options = {"multiplier": 2**30, "shift": 30, f"{side}_zp": zero_point, f"{side}_unsigned": True}
    result = run(device, device.limits, "RESCALE", stored.view(signed), **options)
    if side == "input":
        expected = (stored.astype(int) - zero_point).clip(np.iinfo(signed).min, np.iinfo(signed).max)
    else:
        result, expected = (
            result.view(dtype),
            (stored.view(signed).astype(int) + zero_point).clip(0, np.iinfo(dtype).max),
        )
    assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("operator", ["GATHER", "SCATTER"])
@pytest.mark.parametrize("bad", [-1, 5, 2**31 - 1, -(2**31), 2**30])
def test_an_index_out_of_range_is_an_error_and_touches_nothing(device, limits, operator, bad):
    builder = vkaccel.GraphBuilder()
    inputs = {
        "values": normal(0, 2, 5, 4),
        "indices": np.array([[0, 4], [bad, 1]], np.int32),
        "updates": normal(1, 2, 2, 4),
    }
    operands = [builder.input(name, x.shape, x.dtype) for name, x in inputs.items()]
    graph = builder.build(builder.operator(operator, *operands[: 2 + (operator == "SCATTER")], name="y"))
    with vkaccel.Program(device, lower(prepare(graph), limits)) as program:
        before, out, after = (device.tensor(np.full(graph.outputs[0].shape, 7, np.float32)) for _ in range(3))
        job = program.submit(inputs, out={"y": out})
        for _ in range(2):
            with pytest.raises(
                vkaccel.InputError, match=f"{operator} 'y': index {bad} in 'indices' is out of range.*0 to 4"
            ):
                job.result()
        assert (before.numpy() == 7).all() and (after.numpy() == 7).all()
        assert np.isfinite(program.run(inputs | {"indices": [[0, 4], [2, 1]]})["y"]).all()


@pytest.mark.parametrize("budget", BUDGETS[:2], ids=["whole", "split"])
@pytest.mark.parametrize("at", [0, -1])
def test_intdiv_by_zero_is_an_error(device, limits, budget, at):
    a, b = np.arange(9001, dtype=np.int32), np.full(9001, -7, np.int32)
    assert np.array_equal(run(device, replace(limits, **budget), "INTDIV", a, b), -(a // 7))
    b[at] = 0
    with pytest.raises(vkaccel.InputError, match="INTDIV 'y': integer division by zero; the divisor 'x1'"):
        run(device, replace(limits, **budget), "INTDIV", a, b, name="y")


@pytest.mark.parametrize("constants", [{}, {"b": [3, 1]}, {"a": [7, 8], "b": [3, 1]}], ids=str)
def test_intdiv_by_zero_is_not_folded_or_fused_away(device, constants):
    builder = vkaccel.GraphBuilder()
    a, b = (builder.input(name, (2,), np.int32) for name in "ab")
    graph = builder.build(builder.add(builder.intdiv(a, builder.sub(b, builder.constant([1], np.int32)), name="y"), a))
    program = vkaccel.load(graph, device=device, constants=constants)
    with pytest.raises(vkaccel.InputError, match="INTDIV 'y': integer division by zero"):
        program.run({name: x for name, x in {"a": [7, 8], "b": [3, 1]}.items() if name not in constants})


def test_intdiv_by_a_nonzero_constant_fuses_and_has_no_check(device):
    builder = vkaccel.GraphBuilder()
    quotient = builder.intdiv(builder.input("a", (2,), np.int32), builder.constant([2, -3], np.int32))
    graph = builder.build(builder.add(quotient, quotient, name="y"))
    plan = lower(optimized(prepare(graph)), device.limits)
    assert len(plan.dispatches) == 1
    assert run_guarded(device, plan, {"a": np.int32([7, 8])})["y"].tolist() == [6, -4]


def test_results_of_a_transposed_convolution_that_no_tap_reaches_hold_the_bias(device, limits):
    builder, bias = vkaccel.GraphBuilder(), np.int32([5, 6, 7])
    image = builder.input("x", (1, 2, 2, 1), np.int8)
    graph = builder.build(builder.transpose_conv2d(image, np.ones((3, 1, 1, 1)), bias, stride=(2, 2)))
    (y,) = run_guarded(device, lower(prepare(graph), limits), {"x": np.ones((1, 2, 2, 1), np.int8)}).values()
    assert np.array_equal(y[0], np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]])[..., None] + bias)
