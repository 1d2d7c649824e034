"""Each way to run a product or an attention that tuning may pick, on whichever instructions the device has."""

import os
from dataclasses import replace

import numpy as np
import pytest

import vkaccel
from tests import attention_reference as reference
from tests.support import normal, run_guarded
from vkaccel.diagnostics.oracles import matmul_error
from vkaccel.graph import dtypes as t
from vkaccel.lowering import lower
from vkaccel.passes import prepare

# By default, every third; the first is among them.
STRIDE = 1 if "VKACCEL_TEST_SEEDS" in os.environ else 3


def results(device, limits, graph, inputs):
    ((site, (names, _)),) = lower(graph := prepare(graph), limits).choices.items()
    for name in names[::STRIDE]:
        (result,) = run_guarded(device, lower(graph, replace(limits, tuned={site: name})), inputs).values()
        yield name, result


def test_fp16_products(device, limits):
    a, b, builder = normal(0, 2, 141, 77).astype(t.FP16), normal(1, 2, 77, 150).astype(t.FP16), vkaccel.GraphBuilder()
    graph = builder.build(builder.matmul(builder.input("a", a.shape, t.FP16), b, dtype=t.FP32))
    for name, result in results(device, limits, graph, {"a": a}):
        assert matmul_error(result, a, b) < 1, name


@pytest.mark.parametrize(
    "budget", [{}, pytest.param({"max_loop_trips": 2}, marks=pytest.mark.large)], ids=["whole", "resumed"]
)
def test_int8_convolutions_with_both_zero_points(device, budget):
    random, builder = np.random.default_rng(0), vkaccel.GraphBuilder()
    x, weights = random.integers(-128, 128, (1, 11, 13, 22), t.INT8), random.integers(-128, 128, (70, 3, 3, 22), t.INT8)
    graph = builder.build(builder.conv2d(builder.input("x", x.shape, t.INT8), weights, [5], -128, 127, pad=[1] * 4))
    framed = np.pad(x.astype(int) + 128, [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(framed, (3, 3), (1, 2))
    expected = np.einsum("nyxcij,oijc->nyxo", patches, weights.astype(int) - 127) + 5
    for name, result in results(device, replace(device.limits, kernel_class="gpu", **budget), graph, {"x": x}):
        assert np.array_equal(result, expected), name


def test_fp16_attention(device, limits):
    shapes, builder = {"q": (1, 4, 21, 44), "k": (1, 2, 150, 44), "v": (1, 2, 150, 70)}, vkaccel.GraphBuilder()
    inputs = {name: normal(seed, *shape).astype(t.FP16) for seed, (name, shape) in enumerate(shapes.items())}
    operands = (builder.input(name, shape, t.FP16) for name, shape in shapes.items())
    graph = builder.build(builder.attention(*operands, causal="bottom_right")[0])
    for _, result in results(device, limits, graph, inputs):
        reference.assert_close(result, reference.forward(**inputs, causal="bottom_right")[0])


def test_fp16_paged_attention_with_fp32_results(device, limits):
    inputs, builder = reference.paged_call(0, 32, 2, 80, 7, [300, 0, 33], dtype=t.FP16), vkaccel.GraphBuilder()
    operands = (builder.input(name, x.shape, x.dtype) for name, x in inputs.items())
    graph = builder.build(builder.paged_attention(*operands, dtype=t.FP32))
    for _, result in results(device, replace(limits, max_buffer_range=2**16), graph, inputs):
        reference.assert_close(result, reference.paged(**inputs))
