"""The attention operators against float64, in both classes of kernels."""

import os
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import vkaccel
from tests import attention_reference as reference
from tests.attention_reference import assert_close, exact_operands, paged_call, random_call
from tests.passes.test_attention import spelled_out
from tests.support import normal, optimized, run_guarded
from vkaccel.graph import dtypes as t
from vkaccel.lowering import lower
from vkaccel.lowering.operators.attention import backward
from vkaccel.passes import prepare

SEEDS = range(int(os.environ.get("VKACCEL_TEST_SEEDS", "3")))
SMALL_RANGE = {"max_buffer_range": 2**14, "max_texels": 2**10}


def run(device, limits, kind, operands, count=None, **options):
    builder = vkaccel.GraphBuilder()
    inputs = operands | {name: options.pop(name) for name in ("bias", "mask") if name in options}
    specs = {name: builder.input(name, x.shape, x.dtype) for name, x in inputs.items()}
    results = builder.operator(kind, **specs, **options)
    graph = builder.build(*([results] if isinstance(results, vkaccel.TensorSpec) else results[:count]))
    return list(run_guarded(device, lower(prepare(graph), limits), inputs).values())


def check(device, limits, operands, options, gradients=True):
    out, lse = run(device, limits, "ATTENTION", operands, **options)
    for result, expected in zip((out, lse), reference.forward(**operands, **options), strict=True):
        assert_close(result, expected, least_scale=1)
    if gradients:
        given = operands | {"grad_out": normal(9, *out.shape).astype(out.dtype), "out": out}
        expected = reference.backward(**given, **options)
        results = run(device, limits, "ATTENTION_BACKWARD", given | {"lse": lse}, len(expected), **options)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted, least_scale=10)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_random_calls(device, limits, seed):
    check(device, limits, *random_call(seed + 1000 * (limits.kernel_class == "gpu")))


def test_the_largest_heads(device, limits):
    operands = {"q": normal(0, 1, 2, 9, 512), "k": normal(1, 1, 1, 50, 512), "v": normal(2, 1, 1, 50, 509)}
    check(device, limits, operands, {}, gradients=False)


@pytest.mark.parametrize(
    "budget", [SMALL_RANGE, {"max_workgroups": (1, 1, 1)}, {"max_loop_trips": 64}, {"max_submit_work": 10**7}], ids=str
)
def test_small_budgets(device, limits, budget):
    operands = {"q": normal(0, 2, 4, 40, 16), "k": normal(1, 2, 2, 300, 16), "v": normal(2, 2, 2, 300, 16)}
    options = {"bias": normal(3, 4, 40, 300), "causal": "bottom_right"}
    check(device, replace(limits, **budget), operands, options, gradients=False)


@pytest.mark.large
def test_a_shard_as_long_as_the_loop_budget_allows(device, limits):
    q, k = np.zeros((1, 1, 256, 8), np.float32), np.zeros((1, 1, 110_000, 8), np.float32)
    v = np.linspace(0, 2, k.size, dtype=np.float32).reshape(k.shape)
    (out,) = run(device, limits, "ATTENTION", {"q": q, "k": k, "v": v}, 1)
    np.testing.assert_allclose(out, 1, rtol=1e-3)


@pytest.mark.slow
def test_backward_in_many_chunks(device, limits, monkeypatch):
    monkeypatch.setattr(backward, "_CHUNK_SCORES", {"cpu": 512, "gpu": 512})
    monkeypatch.setattr(backward, "_LEAST_ROWS", 32)
    operands = {"q": normal(0, 2, 4, 48, 16), "k": normal(1, 2, 2, 32, 16), "v": normal(2, 2, 2, 32, 16)}
    check(device, limits, operands, {"bias": normal(3, 4, 1, 32), "causal": "bottom_right"})


@pytest.mark.parametrize("keys", [6, 1200], ids=["whole", "in shards"])
def test_rows_that_are_masked_or_far_below_zero(device, limits, keys):
    q, k, v = np.zeros((1, 1, 4, 8), np.float32), normal(1, 1, 1, keys, 8), normal(2, 1, 1, keys, 8)
    bias = np.float32([-np.inf, np.finfo(np.float32).min, -7e4, np.nan])[:, None].repeat(keys, 1)
    bias[2, -1] = -6e4
    out, lse = (x[0, 0] for x in run(device, limits, "ATTENTION", {"q": q, "k": k, "v": v}, bias=bias))
    assert not out[0].any() and lse[0] == -np.inf
    assert_close(out[1:3], np.stack([v[0, 0].mean(0), v[0, 0, -1]]))
    assert lse[2] == -6e4 and np.isnan(out[3]).all()


def huge_biases(dtype):
    """For each of 12 queries, what all its keys have added."""
    largest = float(ml_dtypes.finfo(dtype).max)
    rows = [0, -1e4, -1e5, -1e6, -3e7, -1e9, 1e4, 1e9, -largest, largest, 0, -5000]
    return np.clip(rows, -largest, largest)[:, None]


@pytest.mark.parametrize(
    ("dtype", "width", "options", "chunk"),
    [
        (t.FP32, 2, {"causal": "top_left", "mask": normal(5, 12, 20) < 0.5}, 320),
        (t.FP16, 16, {"causal": "bottom_right"}, 2**20),
        (t.BF16, 16, {}, 2**20),
    ],
    ids=["masked chunks", "causal fp16", "bf16"],
)
@pytest.mark.slow
def test_gradients_of_rows_under_a_huge_bias(device, limits, monkeypatch, dtype, width, options, chunk):
    monkeypatch.setattr(backward, "_CHUNK_SCORES", {"cpu": chunk, "gpu": chunk})
    monkeypatch.setattr(backward, "_LEAST_ROWS", 16)
    q, k, v, grad = exact_operands(dtype, width)
    operands, bias = {"q": q, "k": k, "v": v}, (huge_biases(dtype) + normal(4, 2, 4, 12, 20)).astype(dtype)
    out, lse = run(device, limits, "ATTENTION", operands, bias=bias, **options)
    given = operands | {"grad_out": grad, "out": out}
    results = run(device, limits, "ATTENTION_BACKWARD", given | {"lse": lse}, bias=bias, **options)
    expected = reference.backward(**given, bias=reference.as_added_in_fp32(bias, q, k), **options)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("dtype", [t.FP32, t.FP16], ids=str)
def test_fusion_keeps_the_meaning_of_rows_that_are_all_padding(device, limits, dtype):
    inputs = {name: normal(seed, 3, 2, 10, 8).astype(dtype) for seed, name in enumerate("qkv")}
    inputs["bias"] = np.array([0, np.finfo(dtype).min, -np.inf], dtype).repeat(10).reshape(3, 1, 1, 10)
    graph = optimized(prepare(spelled_out(inputs)), device)
    assert "ATTENTION" in {operator.kind for operator in graph.operators}
    (out,) = run_guarded(device, lower(graph, limits), inputs).values()
    q, k, v = (inputs[name] for name in "qkv")
    assert_close(out[:1], reference.forward(q[:1], k[:1], v[:1], scale=0.25)[0], least_scale=4)
    assert_close(out[1], v[1].astype(np.float64).mean(1, keepdims=True).repeat(10, 1))
    assert np.isnan(out[2]).all()


def check_paged(device, limits, operands, **options):
    (out,) = run(device, limits, "PAGED_ATTENTION", operands, dtype=np.float32, **options)
    assert_close(out, reference.paged(**operands, **options))


@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "block", "lengths", "capacity"),
    [
        pytest.param(16, 1, 128, 128, [8192], 32768, id="Case1"),
        pytest.param(64, 1, 128, 64, [8192], 32768, id="Case2"),
        pytest.param(64, 1, 256, 64, [8192], 32768, id="Case3"),
        (16, 1, 256, 16, [33, 64, 128, 15], None),
        (6, 2, 80, 7, [33, 0, 128, 15], 200),
        (5, 5, 96, 1, [0, 70], None),
    ],
    ids=str,
)
def test_paged(device, limits, heads, key_heads, dim, block, lengths, capacity):
    check_paged(device, limits, paged_call(0, heads, key_heads, dim, block, lengths, capacity), scale=1.0)


def test_a_cache_past_the_buffer_range(device, limits):
    operands = paged_call(1, 4, 2, 24, 6, [500, 0, 77], dtype=t.FP16, width=10)
    check_paged(device, replace(limits, **SMALL_RANGE), operands)


@pytest.mark.parametrize(
    ("operand", "at", "value"),
    [("block_table", (1, 2), -1), ("block_table", (0, 0), 6), ("context_lens", 1, 13), ("context_lens", 0, -2)],
)
def test_an_entry_or_a_length_out_of_range(device, limits, operand, at, value):
    operands = paged_call(2, 2, 1, 8, 4, [5, 9])
    operands[operand][at] = value
    with pytest.raises(vkaccel.InputError, match=f"{value} in '{operand}' is out of range"):
        run(device, limits, "PAGED_ATTENTION", operands)
