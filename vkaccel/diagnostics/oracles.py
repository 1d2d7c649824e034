"""What MATMUL and attention must give, worked out with NumPy."""

import numpy as np

from vkaccel.plan.specs import Array


def matmul_error(result: Array, a: Array, b: Array) -> float:
    """The worst error against float64, as a share of what FP32 rounding can explain. A right result stays under 1.

    Rounding errors add up like a random walk, so the bound is 4 sqrt(K) half-ulps of the terms' root sum of squares,
    which holds for terms of either sign in any order, and is far tighter than the worst case.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    expected = a @ b
    scale = np.sqrt(a**2 @ b**2) + np.abs(expected)
    bound = 4 * np.sqrt(a.shape[-1]) * 2.0**-24 * scale + np.finfo(np.float32).tiny
    return float(np.nan_to_num(np.abs(result - expected) / bound, nan=np.inf).max())


def ascending_sum(a: Array, b: Array) -> Array:
    """MATMUL as `strict=True` defines it: each product rounded to FP32, then added in the order of k."""
    total = np.zeros((*a.shape[:2], b.shape[2]), np.float32)
    depth = max(1, 2**22 // total.size)
    for k in range(0, a.shape[2], depth):
        terms = a[:, :, k : k + depth, None] * b[:, None, k : k + depth]
        terms[:, :, 0] += total
        total = np.add.accumulate(terms, axis=2)[:, :, -1]
    return total


def attention_weights(q: Array, k: Array, scale: float, bias: Array | float = 0.0) -> tuple[Array, Array]:
    """The softmax and its log-sum-exp, in float64. A bias of -inf masks."""
    scores = q.astype(np.float64) @ for_each_head(k, q).swapaxes(2, 3) * scale + bias
    largest = np.nan_to_num(scores.max(3, keepdims=True), neginf=0)
    powers = np.exp(scores - largest)
    totals = powers.sum(3, keepdims=True)
    with np.errstate(divide="ignore"):
        return powers / np.where(totals == 0, 1, totals), (largest + np.log(totals))[..., 0]


def for_each_head(shared: Array, q: Array) -> Array:
    return shared.astype(np.float64).repeat(q.shape[1] // shared.shape[1], 1)
