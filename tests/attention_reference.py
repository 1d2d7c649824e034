"""Attention and its gradients in float64, and seeded arguments for them."""

import numpy as np

from tests.support import normal
from vkaccel.diagnostics.oracles import attention_weights, for_each_head
from vkaccel.graph import dtypes as t

# Of the largest value: half a unit in the result's last place, and FP32's own rounding.
TOLERANCES = {t.FP32: 2e-5, t.FP16: 6e-4, t.BF16: 4e-3}


def weights(q, k, bias=None, mask=None, causal=None, scale=None):
    tokens, keys = q.shape[2], k.shape[2]
    diagonal = {None: keys, "top_left": 0, "bottom_right": keys - tokens}[causal]
    kept = np.tri(tokens, keys, diagonal, bool) & (True if mask is None else mask)
    added = np.where(kept, 0 if bias is None else bias.astype(np.float64), -np.inf)
    return attention_weights(q, k, q.shape[3] ** -0.5 if scale is None else scale, added)


def forward(q, k, v, **options):
    p, lse = weights(q, k, **options)
    return p @ for_each_head(v, q), lse


def backward(grad_out, q, k, v, out, **options):
    """`out` is taken as given, since rounding it to FP16 or BF16 is part of the input."""
    grad, p, scale = grad_out.astype(np.float64), weights(q, k, **options)[0], options.get("scale")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    ds = p * (grad @ for_each_head(v, q).swapaxes(2, 3) - (grad * out.astype(np.float64)).sum(3, keepdims=True))
    dk, dv = (
        x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(2)
        for x in (ds.swapaxes(2, 3) @ q.astype(np.float64) * scale, p.swapaxes(2, 3) @ grad)
    )
    gradients = [ds @ for_each_head(k, q) * scale, dk, dv]
    if (bias := options.get("bias")) is not None:
        repeated = tuple(axis for axis, size in enumerate((1, 1, 1, 1, *bias.shape)[-4:]) if size == 1)
        gradients.append(ds.sum(repeated).reshape(bias.shape))
    return gradients


def as_added_in_fp32(bias, q, k):
    """The bias that gives, in float64, the scores that FP32 gives. Under -1e9, FP32 rounds all the products away."""
    products = q.astype(np.float64) @ for_each_head(k, q).swapaxes(2, 3) * q.shape[3] ** -0.5
    return (products + bias.astype(np.float64)).astype(np.float32) - products


def paged(q, k_cache, v_cache, block_table, context_lens, scale=None):
    out, block = np.zeros((*q.shape[:2], v_cache.shape[3])), k_cache.shape[1]
    for number, length in enumerate(context_lens):
        tokens = np.arange(length)
        k, v = (
            c[block_table[number, tokens // block], tokens % block].swapaxes(0, 1)[None] for c in (k_cache, v_cache)
        )
        if length:  # a group's heads as tokens, which spares repeating the keys
            rows = q[number].reshape(1, k.shape[1], -1, q.shape[2])
            out[number] = forward(rows, k, v, scale=scale)[0].reshape(out.shape[1:])
    return out


def assert_close(result, expected, least_scale=1e-30):
    finite = np.isfinite(expected)
    allowed = TOLERANCES[result.dtype] * np.abs(expected[finite]).max(initial=least_scale)
    np.testing.assert_allclose(result.astype(np.float64), expected, 0, allowed, equal_nan=False)


def random_call(seed):
    """The operands and the options of `attention`."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def broadcasting():
        shape = tuple(pick(1, size) for size in (batch, heads, tokens, keys))
        return shape[pick(0, 0, 0, 1, 2, 3) :]

    batch, key_heads, dtype = pick(1, 2, 3), pick(1, 2, 3), pick(t.FP32, t.FP32, t.FP16, t.BF16)
    heads, tokens, keys = key_heads * pick(1, 1, 2, 3), pick(1, 3, 16, 37, 70), pick(1, 5, 32, 67, 200, 1300)
    dim = pick(1, 7, 16, 32, 64, 80, 96, 128, 250)
    shapes = (heads, tokens, dim), (key_heads, keys, dim), (key_heads, keys, pick(dim, dim, 3, 40, 64))
    operands = {
        name: random.normal(size=(batch, *shape)).astype(dtype) for name, shape in zip("qkv", shapes, strict=True)
    }
    options = {
        "bias": pick(None, *[random.normal(size=broadcasting()).astype(pick(dtype, t.FP32))] * 2),
        "mask": pick(None, random.random(broadcasting()) < 0.7),
        "causal": pick(None, None, "top_left", "bottom_right"),
        "scale": pick(None, 0.1, -0.05),
    }
    return operands, {name: value for name, value in options.items() if value is not None}


def exact_operands(dtype=t.FP32, width=16):
    """q, k, v and grad_out. The products of q and k are exact in FP32, so any order of summing rounds a score alike."""
    q, k = (np.round(4 * x) / 4 for x in (normal(0, 2, 4, 12, 16), normal(1, 2, 2, 20, 16)))
    return [x.astype(dtype) for x in (q, k, normal(2, 2, 2, 20, width), normal(3, 2, 4, 12, width))]


def paged_call(seed, heads, key_heads, dim, block, lengths, capacity=None, dtype=t.BF16, width=None):
    """Blocks are shuffled, unused slots hold NaN, and unused table entries are far out of range."""
    random, needs = np.random.default_rng(seed), [-(-length // block) for length in lengths]
    blocks = random.permutation(sum(needs) + 1).tolist()
    table = np.full((len(lengths), -(-(capacity or max(*lengths, 1)) // block)), -12345, np.int32)
    caches = [np.full((len(blocks), block, key_heads, size), np.nan, dtype) for size in (dim, width or dim)]
    for row, need, length in zip(table, needs, lengths, strict=True):
        row[:need], tokens = [blocks.pop() for _ in range(need)], np.arange(length)
        for cache, bound in zip(caches, (0.5, 1), strict=True):
            values = random.random((length, *cache.shape[2:]), np.float32)
            cache[row[tokens // block], tokens % block] = (2 * values - 1) * bound
    q = random.uniform(-0.5, 0.5, (len(lengths), heads, dim)).astype(dtype)
    return {"q": q, "k_cache": caches[0], "v_cache": caches[1], "block_table": table, "context_lens": np.int32(lengths)}
