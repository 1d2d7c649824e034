"""The attention functions, as users call them."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import vkaccel
from tests import attention_reference as reference
from tests.attention_reference import assert_close, exact_operands, paged_call
from tests.support import normal
from vkaccel.graph import dtypes as t
from vkaccel.lowering import lower
from vkaccel.lowering.memory import lay_out
from vkaccel.plan.limits import TYPICAL_GPU

Q, K, V, GRAD = (normal(seed, 2, 4, 8, 8) for seed in range(4))


def test_biases_of_every_shape_take_turns(device):
    shapes = list(product((1, 2), (1, 4), (1, 8), (1, 8)))
    for seed, shape in enumerate(shapes + shapes[::-1]):
        bias = normal(seed, *shape)
        assert_close(vkaccel.attention(Q, K, V, bias=bias, device=device), reference.forward(Q, K, V, bias=bias)[0])


@pytest.mark.parametrize("shape", [(2, 4, 8, 8), (1, 4, 8, 8), (2, 1, 8, 8), (8, 8), (8,), (2, 1, 8, 1), ()], ids=str)
def test_dbias_has_the_shape_of_the_bias_and_the_same_bits_each_time(device, shape):
    options = {"bias": np.asarray(normal(5, *shape))}
    out, lse = vkaccel.attention(Q, K, V, return_lse=True, device=device, **options)
    first, second = (vkaccel.attention_backward(GRAD, Q, K, V, out, lse, device=device, **options) for _ in range(2))
    for result, again, expected in zip(first, second, reference.backward(GRAD, Q, K, V, out, **options), strict=True):
        assert_close(result, expected, least_scale=1)
        assert result.tobytes() == again.tobytes()


def test_shards_add_up_to_the_whole(device):
    bias, mask, shards = normal(5, 8), np.tri(8, k=-1, dtype=bool), (slice(0, 4), slice(4, 8))
    calls = [((Q, K[:, :, s], V[:, :, s]), {"bias": bias[s], "mask": mask[:, s], "device": device}) for s in shards]
    parts = [vkaccel.attention(*operands, return_lse=True, **options) for operands, options in calls]
    out, lse = vkaccel.merge_attention(*zip(*parts, strict=True), device=device)
    for result, expected in zip((out, lse), reference.forward(Q, K, V, bias=bias, mask=mask), strict=True):
        assert_close(result, expected)

    gradients = [vkaccel.attention_backward(GRAD, *operands, out, lse, **options) for operands, options in calls]
    dq, dk, dv, dbias = zip(*gradients, strict=True)
    whole = sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2), np.concatenate(dbias)
    for result, expected in zip(whole, reference.backward(GRAD, Q, K, V, out, bias=bias, mask=mask), strict=True):
        assert_close(result, expected)


SHARDS = (slice(0, 10), slice(10, 20))


def merge_shards(device, q, k, v, bias):
    parts = [
        vkaccel.attention(q, k[:, :, s], v[:, :, s], bias=bias[:, s], return_lse=True, device=device) for s in SHARDS
    ]
    return vkaccel.merge_attention(*zip(*parts, strict=True), device=device)


def shard_gradients(device, shard, q, k, v, grad, bias, out, lse):
    k, v, bias = k[:, :, shard], v[:, :, shard], bias[:, shard]
    return vkaccel.attention_backward(grad, q, k, v, out, lse, bias=bias, device=device)[:3]


def test_a_shard_that_outweighs_the_other_merges_and_gives_its_gradients(device):
    (q, k, v, grad), least = exact_operands(), np.finfo(np.float32).min
    pairs = [(0, 0), (0, -1e9), (least, 0), (-1e4, 0), (-1e9, -np.inf), (-2e9, -1e9), (-1e4, -1e9), (0, 1e9)]
    pairs += [(-np.inf, least), (-np.inf, -np.inf), (-1e4, -1e4 - 40), (-50, -50)]
    bias = np.float32(pairs).repeat(10, 1)
    added = reference.as_added_in_fp32(bias, q, k)
    out, lse = merge_shards(device, q, k, v, bias)
    assert_close(out, reference.forward(q, k, v, bias=added)[0])

    dq, dk, dv = zip(*(shard_gradients(device, s, q, k, v, grad, bias, out, lse) for s in SHARDS), strict=True)
    results = sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2)
    for result, wanted in zip(results, reference.backward(grad, q, k, v, out, bias=added)[:3], strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("huge", [-2e5, -1e9, np.finfo(np.float32).min, 1e9])
def test_shards_that_tie_under_a_huge_bias_are_refused(device, huge):
    (q, k, v, grad), bias = exact_operands(), np.zeros((12, 20), np.float32)
    bias[7] = huge
    with pytest.raises(vkaccel.InputError, match=r"MERGE_ATTENTION.*cannot be weighed.*mask="):
        merge_shards(device, q, k, v, bias)

    out, lse = vkaccel.attention(q, k, v, bias=bias, return_lse=True, device=device)
    with pytest.raises(vkaccel.InputError, match=r"ATTENTION_BACKWARD.*these keys alone.*mask="):
        shard_gradients(device, SHARDS[0], q, k, v, grad, bias, out, lse)

    grad[:, :, 7] = 0  # the row's weights then do not matter
    dv = shard_gradients(device, SHARDS[0], q, k, v, grad, bias, out, lse)[2]
    assert_close(dv, reference.backward(grad, q, k, v, out, bias=bias)[2][:, :, SHARDS[0]])


def test_a_shard_with_the_same_values_as_the_other_is_told_by_its_total(device):
    (q, k, v, grad), bias = exact_operands(), np.full((12, 20), -2e5, np.float32)
    v[:] = 1
    out, lse = vkaccel.attention(q, k, v, bias=bias, return_lse=True, device=device)
    with pytest.raises(vkaccel.InputError, match="these keys alone"):
        shard_gradients(device, SHARDS[0], q, k, v, grad, bias, out, lse)


@pytest.mark.parametrize(("dtype", "column", "gap"), [(t.FP32, 3, 0.004), (t.FP32, 15, 1), (t.BF16, 9, 0.125)])
def test_a_shard_is_told_by_any_one_column(device, dtype, column, gap):
    (q, k, v, grad), bias = exact_operands(dtype), np.full((12, 20), -1e9, np.float32)
    v[:] = 1
    v[:, :, SHARDS[1], column] += gap
    out, lse = vkaccel.attention(q, k, v, bias=bias, return_lse=True, device=device)
    with pytest.raises(vkaccel.InputError, match="these keys alone"):
        shard_gradients(device, SHARDS[0], q, k, v, grad, bias, out, lse)


def test_an_out_that_is_subnormal_and_was_widened_still_matches(device):
    (q, k, v, grad), bias = exact_operands(t.FP16), np.full((12, 20), -1e9, np.float32)
    v[..., 5] *= 1e-6
    out, lse = vkaccel.attention(q, k, v, bias=bias, return_lse=True, device=device)
    dv = shard_gradients(device, slice(None), q, k, v, grad, bias, out.astype(np.float32), lse)[2]
    assert_close(dv, reference.backward(grad, q, k, v, out, bias=reference.as_added_in_fp32(bias, q, k))[2])


@pytest.mark.parametrize(("offset", "slope"), [(-1e4, 0), (-65504, 0), (-1e5, 0), (16000, 0.5)])
def test_shards_under_padding_or_alibi_are_as_exact_as_their_scores(device, offset, slope):
    (q, k, v, grad), bias = exact_operands(), np.tile(np.float32(offset + slope * np.arange(20)), (12, 1))
    added = reference.as_added_in_fp32(bias, q, k)
    out, lse = merge_shards(device, q, k, v, bias)
    dq, dk, dv = zip(*(shard_gradients(device, s, q, k, v, grad, bias, out, lse) for s in SHARDS), strict=True)
    results = out, sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2)
    expected = reference.forward(q, k, v, bias=added)[0], *reference.backward(grad, q, k, v, out, bias=added)[:3]
    last_place = np.spacing(np.float32(abs(offset)))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, 0, last_place * np.abs(wanted).max())


def test_a_bias_of_zero_renormalizes_huge_logits(device):
    q, k, v, grad = exact_operands()
    q, k[:, :, 10:] = q * 2**24, k[:, :, :10]  # each row's weight is split between keys that tie
    out, lse = vkaccel.attention(q, k, v, return_lse=True, device=device)
    dv = vkaccel.attention_backward(grad, q, k, v, out, lse, bias=0.0, device=device).dv
    assert_close(dv, reference.backward(grad, q, k, v, out)[2])


def test_tensors_in_give_tensors_out_and_lists_work(device):
    out, lse = vkaccel.attention(device.tensor(Q), K.tolist(), V.astype(">f8"), causal=True, return_lse=True)
    assert isinstance(out, vkaccel.Tensor) and isinstance(lse, vkaccel.Tensor)
    assert_close(out.numpy(), reference.forward(Q, K, V, causal="top_left")[0])
    assert vkaccel.attention_backward(GRAD, Q, K, V, out, lse, causal=True).dbias is None


def test_no_keys_or_no_queries(device):
    out, lse = vkaccel.attention(Q, K[:, :, :0], V[:, :, :0], return_lse=True, device=device)
    assert out.shape == Q.shape and not out.any() and (lse == -np.inf).all()
    gradients = vkaccel.attention_backward(GRAD[:, :, :0], Q[:, :, :0], K, V, out[:, :, :0], lse[:, :, :0])
    assert gradients.dk.shape == K.shape and not gradients.dk.any()


def test_a_cache_grows_in_place_and_compiles_nothing_new(any_memory_device):
    device, operands = any_memory_device, paged_call(0, 4, 2, 16, 4, [9, 12])
    q, k_values, v_values, table, _ = operands.values()
    caches = [device.tensor(np.full_like(values, np.nan)) for values in (k_values, v_values)]
    for length in range(1, 10):
        at = table[:, (length - 1) // 4], (length - 1) % 4
        for cache, values in zip(caches, (k_values, v_values), strict=True):
            cache.write(values[at], at=at)
        out = vkaccel.paged_attention(q, *caches, table, [length] * 2, out_dtype=np.float32)
        assert_close(out, reference.paged(q, k_values, v_values, table, [length] * 2))
    assert len(device._programs) == 1
    assert vkaccel.paged_attention(q, *caches, table, [0, 0]).dtype == t.BF16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[:, :, :3], "causal": True}, "ambiguous with 3 queries and 8 keys"),
        ({"causal": "lower"}, "top_left or bottom_right"),
        ({"q": Q[0]}, "q must have rank 4"),
        ({"q": Q[:, :3]}, "not a multiple"),
        ({"k": K[..., :4]}, "one dim for q and k"),
        ({"bias": np.zeros((3, 8))}, "must broadcast"),
        ({"bias": np.ones(8, bool)}, "pass booleans as mask="),
        ({"mask": np.zeros(8)}, "additive mask as bias="),
        ({"mask": [2] * 8}, "does not fit bool"),
        ({"scale": np.nan}, "scale=nan"),
    ],
)
def test_bad_arguments(device, changes, message):
    with pytest.raises(vkaccel.InputError, match=message):
        vkaccel.attention(**{"q": Q, "k": K, "v": V, "device": device} | changes)


def test_bad_shards_and_heads_that_are_too_large(device):
    with pytest.raises(vkaccel.InputError, match="shards must be alike"):
        vkaccel.merge_attention([Q, Q[:1]], [Q[..., 0]] * 2, device=device)
    with pytest.raises(vkaccel.InputError, match="2 outs and 1 lses"):
        vkaccel.merge_attention([Q, Q], [Q[..., 0]], device=device)
    with pytest.raises(vkaccel.UnsupportedError, match="513, but can be 512 at most"):
        vkaccel.attention(*[np.zeros((1, 1, 1, 513))] * 3, device=device)


def training_graph(tokens, dim):
    builder = vkaccel.GraphBuilder()
    q, k, v, grad = (builder.input(name, (1, 2, tokens, dim)) for name in ("q", "k", "v", "grad"))
    out, lse = builder.attention(q, k, v, causal="top_left", scale=0.5)
    return builder.build(out, *builder.attention_backward(grad, q, k, v, out, lse, causal="top_left", scale=0.5)[:3])


def test_working_memory_is_linear_in_tokens():
    limits = replace(TYPICAL_GPU, kernel_class="cpu", subgroup_size=8)
    short, long = (sum(lay_out(lower(training_graph(tokens, 64), limits)).arena.pool_sizes) for tokens in (8192, 16384))
    assert long < 2.05 * short and long < 16384**2 * 4 / 10


def test_a_saved_graph_holds_them_as_custom(device, tmp_path):
    training_graph(8, 8).save(tmp_path / "model.tosa")
    data, inputs = (tmp_path / "model.tosa").read_bytes(), {"q": Q, "k": K, "v": V, "grad": GRAD}
    assert json.dumps({"causal": "top_left", "scale": 0.5}).encode() in data
    out, dq, *_ = vkaccel.load(data, device=device).run({name: x[:1, :2] for name, x in inputs.items()}).values()
    operands, options = (Q[:1, :2], K[:1, :2], V[:1, :2]), {"causal": "top_left", "scale": 0.5}
    assert_close(out, reference.forward(*operands, **options)[0])
    assert_close(dq, reference.backward(GRAD[:1, :2], *operands, out, **options)[0])
    with pytest.raises(vkaccel.InvalidGraphError, match="top_left or bottom_right"):
        vkaccel.load(data.replace(b"top_left", b"top_lefx"))
    with pytest.raises(vkaccel.UnsupportedError, match=r"attributes \['scalf'\]"):
        vkaccel.load(data.replace(b'"scale"', b'"scalf"'))
