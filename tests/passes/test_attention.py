"""Which spellings of attention are fused."""

import numpy as np
import pytest

import vkaccel
from tests.support import normal, optimized
from vkaccel.lowering import lower
from vkaccel.passes import optimize, prepare
from vkaccel.passes.folding import stand_ins
from vkaccel.plan.limits import TYPICAL_GPU

INPUTS = {name: normal(seed, 2, 3, 10, 8) for seed, name in enumerate("qkv")} | {"bias": normal(3, 2, 1, 1, 10)}


def biased(b, scores, bias):
    return b.add(bias, b.mul(scores, [[[[0.25]]]]))


def spelled_out(inputs, scored=biased, axis=3, also_weights=False):
    b = vkaccel.GraphBuilder()
    q, k, v, bias = (b.input(name, x.shape, x.dtype) for name, x in inputs.items())
    batch, heads, tokens, _ = q.shape

    def flat(x):
        return b.reshape(x, (batch * heads, *x.shape[2:]))

    products = b.matmul(flat(q), flat(b.transpose(k, perms=(0, 1, 3, 2))), dtype=q.dtype)
    x = scored(b, b.reshape(products, (batch, heads, tokens, tokens)), bias)
    powers = b.exp(b.sub(x, b.reduce_max(x, axis=axis)))
    weights = b.mul(powers, b.reciprocal(b.reduce_sum(powers, axis=axis)))
    return b.build(b.reshape(b.matmul(flat(weights), flat(v), dtype=q.dtype), v.shape), *[weights] * also_weights)


def fused(graph):
    return "ATTENTION" in {operator.kind for operator in graph.operators}


MINUS_INFINITY = [[[[-np.inf]]]]
FUSED = {
    "plain": lambda b, x, bias: x,
    "scaled and biased": biased,
    "kept": lambda b, x, bias: b.select(b.greater(bias, [[[[0]]]]), x, MINUS_INFINITY),
    "filled, then biased": lambda b, x, bias: b.add(b.select(b.greater(bias, [[[[0]]]]), MINUS_INFINITY, x), bias),
}
LEFT = {
    "scaled after the bias": lambda b, x, bias: b.mul(b.add(x, bias), [[[[0.25]]]]),
    "scaled by a tensor": lambda b, x, bias: b.mul(x, bias),
    "added to itself": lambda b, x, bias: b.add(x, x),
    "capped": lambda b, x, bias: b.tanh(x),
    "filled with a number": lambda b, x, bias: b.select(b.greater(bias, [[[[0]]]]), x, [[[[-1]]]]),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_attention_gives_what_the_graph_gave(name, device):
    graph = spelled_out(INPUTS, FUSED[name])
    assert fused(optimized(prepare(graph)))
    with_fusion, without = (vkaccel.load(graph, device=device, optimize=flag).run(INPUTS) for flag in (True, False))
    np.testing.assert_allclose(*with_fusion.values(), *without.values(), atol=1e-5)


def test_it_takes_one_dispatch():
    assert len(lower(optimized(prepare(spelled_out(INPUTS))), TYPICAL_GPU).dispatches) == 1


@pytest.mark.parametrize(
    "options", [{"axis": 2}, {"also_weights": True}, *({"scored": scored} for scored in LEFT.values())]
)
def test_what_only_looks_like_attention_is_left(options):
    assert not fused(optimized(prepare(spelled_out(INPUTS, **options))))


def test_strict_fuses_no_attention():
    assert not fused(optimize(prepare(spelled_out(INPUTS)), stand_ins, strict=True))
