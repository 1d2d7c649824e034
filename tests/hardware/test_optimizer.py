"""Graphs of many operators against the reference model, optimized and not."""

import os

import numpy as np
import pytest

import vkaccel
from tests.passes.test_passes import NORMALIZATIONS, built
from tests.random_graphs import random_network
from tests.reference import reference
from tests.support import normal, optimized, run_guarded
from vkaccel.graph import dtypes as t
from vkaccel.lowering import lower
from vkaccel.passes import prepare


def check(device, limits, graph, inputs, optimize=True, tolerance=1e-4):
    plan = lower(optimized(prepare(graph), device) if optimize else prepare(graph), limits)
    results = run_guarded(device, plan, inputs)
    for name, expected in reference(graph, inputs, graph.outputs).items():
        expected = expected.astype(np.float64)
        allowed = {t.FP32: tolerance, t.FP16: 4e-3}.get(results[name].dtype, 0) * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(results[name].astype(np.float64), expected, 0, allowed, err_msg=name)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VKACCEL_TEST_SEEDS", "4"))))
def test_random_networks(device, limits, seed):
    graph, inputs = random_network(seed + 1000 * (limits.kernel_class == "gpu"))
    check(device, limits, graph, inputs)
    if seed % 4 == 0:
        check(device, limits, graph, inputs, optimize=False)


@pytest.mark.parametrize(
    ("name", "shape"), list(zip(NORMALIZATIONS, [(37, 301), (9, 5), (64, 384), (3, 40), (20, 2049)], strict=True))
)
def test_normalizations(device, limits, name, shape):
    check(device, limits, built(NORMALIZATIONS[name], shape), {"x": normal(0, *shape)})


def test_a_fused_softmax_keeps_a_masked_row_and_fused_gelu_its_tails(device):
    x = np.float32([[-3e38] * 4, [0, -np.inf, 0, -3e38], [-6e4, -6e4, -7e4, -np.inf]])
    (result,) = vkaccel.load(built(NORMALIZATIONS["softmax"], x.shape), device=device).run({"x": x}).values()
    assert result.tolist() == [[0.25] * 4, [0.5, 0, 0.5, 0], [0.5, 0.5, 0, 0]]

    def gelu(b, x):
        inner = b.mul(b.add(x, b.mul(b.mul(b.mul(x, x), x), [0.044715])), [0.7978845608])
        return b.mul(b.mul(x, [0.5]), b.add(b.tanh(inner), [1]))

    x = np.float32([-1e30, -1e4, -50, 50, 1e4, 1e30])
    (result,) = vkaccel.load(built(gelu, x.shape), device=device).run({"x": x}).values()
    assert result.tolist() == np.maximum(x, 0).tolist()


def test_a_fused_cast_still_rounds(device):
    graph, x = built(lambda b, x: b.cast(b.cast(x, dtype=np.float16), dtype=np.float32), (99,)), 4e4 * normal(0, 99)
    with np.errstate(over="ignore"):
        assert np.array_equal(*vkaccel.load(graph, device=device).run({"x": x}).values(), x.astype(np.float16))


def test_fused_arithmetic_is_not_rewritten(device):
    builder = vkaccel.GraphBuilder()
    x, big, huge = (builder.input(name, (2,)) for name in ("x", "big", "huge"))
    graph = builder.build(
        builder.sub(builder.add(x, big), big),
        builder.add(builder.mul(x, huge), builder.mul(x, builder.abs(huge))),
    )
    inputs = {"x": [0.25, -0.375], "big": [1.5 * 2**23] * 2, "huge": [2.0**127] * 2}
    rounded, scaled = vkaccel.load(graph, device=device).run(inputs).values()
    assert (rounded.tolist(), scaled.tolist()) == ([0, 0], [2.0**126, -1.5 * 2**126])
