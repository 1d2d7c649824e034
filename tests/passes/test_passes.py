"""What each rewrite does to a graph, and to its plan. tests/hardware checks the results."""

import numpy as np
import pytest

import vkaccel
from tests.support import normal, optimized, shared
from vkaccel.diagnostics.profile import summary
from vkaccel.formats import read_model
from vkaccel.graph.pruning import drop_dead_operators
from vkaccel.lowering import lower
from vkaccel.lowering.memory import lay_out
from vkaccel.passes import prepare
from vkaccel.passes.folding import fold_constants
from vkaccel.passes.simplify import absorb_pads, merge_duplicates
from vkaccel.plan.limits import TYPICAL_GPU

WEIGHTS, BIAS = normal(0, 16, 3, 3, 8), normal(1, 16)


def built(body, shape=(1, 12, 12, 8), dtype=np.float32):
    builder = vkaccel.GraphBuilder()
    results = body(builder, builder.input("x", shape, dtype))
    return prepare(builder.build(*(results if isinstance(results, list) else [results])))


def kinds(graph):
    return [str(operator).split()[0] for operator in drop_dead_operators(graph).operators]


def kernels(graph):
    return [dispatch.kernel.module.name.split(".")[0] for dispatch in lower(optimized(graph), TYPICAL_GPU).dispatches]


def test_dead_operators_go_but_writes_to_variables_stay():
    def body(b, x):
        b.exp(x)
        b.variable_write(b.variable("v", np.zeros(3)), b.tanh(x))
        return b.abs(x)

    assert kinds(built(body, (3,))) == ["TANH", "VARIABLE_WRITE", "ABS"]


def test_duplicates_merge_but_near_duplicates_do_not():
    assert kinds(merge_duplicates(built(lambda b, x: b.add(b.mul(b.exp(x), [2]), b.mul(b.exp(x), [2])), (3,)))) == [
        "EXP",
        "MUL",
        "ADD",
    ]
    for other in (
        lambda b, x: b.clamp(x, min_val=-0.0, max_val=1),
        lambda b, x: b.clamp(x, min_val=0, max_val=1, nan_mode="IGNORE"),
    ):
        graph = built(lambda b, x, other=other: b.add(b.clamp(x, min_val=0, max_val=1), other(b, x)))
        assert kinds(merge_duplicates(graph)) == ["CLAMP", "CLAMP", "ADD"]


def test_weights_behind_a_cast_fold_and_a_large_broadcast_does_not():
    def body(b, x):
        weights = b.transpose(b.cast(b.constant(WEIGHTS, np.float16), dtype=np.float32), perms=(0, 2, 1, 3))
        return [b.conv2d(x, weights, BIAS), b.add(b.constant(np.ones((2000, 1))), np.ones((1, 2000)))]

    asked = []
    graph = fold_constants(built(body), lambda part: asked.append(kinds(part)) or {part.outputs[0].name: WEIGHTS})
    assert (asked, kinds(graph)) == ([["CAST", "TRANSPOSE"]], ["CONV2D", "ADD"])


@pytest.mark.parametrize(
    ("padding", "fill", "left"),
    [((0, 0, 1, 2, 0, 1, 0, 0), 0, []), ((0, 0, 1, 2, 0, 1, 0, 0), 1, ["PAD"]), ((1, 0, 1, 1, 1, 1, 0, 0), 0, ["PAD"])],
)
def test_a_convolution_absorbs_a_border_of_zeros(padding, fill, left):
    assert kinds(absorb_pads(built(lambda b, x: b.conv2d(b.pad(x, padding, fill), WEIGHTS, BIAS)))) == [*left, "CONV2D"]


def test_layout_operators_cost_no_dispatch_of_their_own():
    def body(b, x):
        part = b.slice(b.transpose(b.reshape(x, (12, 12, 8)), perms=(1, 0, 2)), (1, 2, 0), (5, 6, 8))
        return b.reshape(b.exp(b.reverse(part, axis=0)), (30, 8))

    assert kernels(built(body)) == ["map"]


def test_a_pointwise_convolution_is_a_plain_product():
    (dispatch,) = lower(built(lambda b, x: b.conv2d(x, WEIGHTS[:, :1, :1], BIAS)), TYPICAL_GPU).dispatches
    assert "AXES" not in dict(dispatch.kernel.constants)


def test_a_chain_is_one_dispatch_up_to_a_value_that_is_needed_outside():
    assert kernels(built(lambda b, x: b.mul(x, b.sigmoid(b.add(x, x))))) == ["map"]
    assert kernels(built(lambda b, x: [b.tanh(b.abs(y := b.exp(b.sin(x)))), y])) == ["map", "map"]


def test_a_long_chain_is_cut_to_what_a_micro_program_holds():
    def body(b, x):
        for number in range(60):
            x = b.add(x, np.full(x.shape, number))
        return x

    assert kernels(built(body)) == ["map"] * 15  # each takes x and four constants


def test_residual_activation_and_rescale_are_an_epilogue():
    def body(b, x):
        y = b.conv2d(x, np.ones((8, 3, 3, 8)), np.ones(8), pad=[1] * 4)
        y = b.rescale(y, [2**30] * 8, [35] * 8, per_channel=True)
        return b.clamp(
            b.rescale(b.add(y, b.rescale(x, 2**30, 30, 5, dtype=np.int32)), 2**30, 31, dtype=np.int8),
            min_val=0,
            max_val=99,
        )

    assert kernels(built(body, dtype=np.int8)) == ["matmul_thin"]


def mean(b, x):
    return b.mul(b.reduce_sum(x, axis=1), [[1 / x.shape[1]]])


NORMALIZATIONS = {
    "softmax": lambda b, x: b.mul(e := b.exp(b.sub(x, b.reduce_max(x, axis=1))), b.reciprocal(b.reduce_sum(e, axis=1))),
    "softmax by logs": lambda b, x: b.exp(b.sub(x, b.log(b.reduce_sum(b.exp(x), axis=1)))),
    "LayerNorm": lambda b, x: b.mul(c := b.sub(x, mean(b, x)), b.rsqrt(b.add(mean(b, b.mul(c, c)), [[1e-5]]))),
    "LayerNorm by moments": lambda b, x: b.mul(
        b.sub(x, m := mean(b, x)), b.rsqrt(b.sub(mean(b, b.mul(x, x)), b.mul(m, m)))
    ),
    "RMSNorm": lambda b, x: b.mul(b.mul(x, b.pow(mean(b, b.pow(b.abs(x), [[2]])), [[-0.5]])), normal(0, 1, x.shape[1])),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_normalizations_are_one_dispatch_however_they_are_spelled(name):
    assert kernels(built(NORMALIZATIONS[name], (50, 384))) == ["rows"]


def test_a_total_that_does_not_meet_its_own_row_is_not_a_row_kernel():
    graph = built(lambda b, x: b.sub(x, b.reshape(b.reduce_sum(x, axis=1), (1, 40))), (40, 40))
    assert kernels(graph) == ["reduce", "map"]


@pytest.mark.parametrize("name", ["resnet18_int8", "face_detection", "hand_landmark"])
def test_the_arena_is_near_the_peak_of_live_tensors(name):
    plan = lower(optimized(prepare(read_model(shared(f"models/{name}/model.tosa")))), TYPICAL_GPU)
    uses = {
        storage: [n for n, d in enumerate(plan.dispatches) if storage in {w.storage for w in d.windows.values()}]
        for storage in lay_out(plan).arena.places
    }
    peak = max(
        sum(s.spec.nbytes for s, times in uses.items() if times[0] <= now <= times[-1])
        for now in range(len(plan.dispatches))
    )
    assert peak <= summary(plan)["arena_bytes"] <= 1.2 * peak


def test_one_very_long_row_keeps_the_fusion_that_it_can():
    assert kernels(built(NORMALIZATIONS["softmax"], (1, 10**6))).count("map") == 2
