"""The self-test's graphs, which between them use every kernel, and what NumPy says they must give."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkaccel.builder import GraphBuilder
from vkaccel.diagnostics.oracles import ascending_sum, attention_weights, for_each_head, matmul_error
from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import BF16, FP8E4M3, FP16, FP32, INT8
from vkaccel.graph.ir import Graph
from vkaccel.passes.fusion import fuse
from vkaccel.plan.specs import Array, TensorSpec


@dataclass(frozen=True)
class Case:
    name: str
    graph: Graph
    inputs: Mapping[str, Array]
    is_right: Callable[[Array, bool], bool]  # given the output and whether the run was strict


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    bits = random.integers(0, 2**32, 70_001, np.uint32).view(FP32)  # NaNs and subnormals among them
    yield _case("IDENTITY", [bits], bits)
    for batch, m, k, n, frozen in [
        (2, 131, 53, 141, False),
        (1, 128, 64, 256, True),
        (1, 1, 1000, 1100, True),
        (1, 300, 257, 1, False),
        (1, 3, 40_000, 5, False),
    ]:
        yield _matmul(*(random.standard_normal((batch, *shape), FP32) for shape in ((m, k), (k, n))), frozen=frozen)

    x, small = random.standard_normal((67, 301), FP32), random.integers(-128, 128, (67, 301), INT8)
    wide = x.astype(np.float64)
    yield _case("MUL", [x.astype(FP16), x[:1].astype(FP16)], x.astype(FP16) * x[:1].astype(FP16), 1e-4)
    yield _case("TANH", [x], np.tanh(wide), 1e-6)
    yield _case("SIN", [x * 2**20], np.sin(wide * 2**20), 1e-6)
    yield _case("CAST", [x], x.astype(FP8E4M3), dtype=FP8E4M3)
    yield _case("RESCALE", [small], ((small.astype(int) * 3 + 2) >> 2).astype(INT8), multiplier=3 << 29, shift=31)
    yield _case("TRANSPOSE", [x.astype(BF16)], x.astype(BF16).T, perms=(1, 0))
    yield _case("PAD", [small], np.pad(small, [(1, 0), (2, 3)]), padding=(1, 0, 2, 3))
    yield _case("GATHER", [x[None]], x[None, [66, 0, 5]], indices=[[66, 0, 5]])
    yield _case("REDUCE_SUM", [x], wide.sum(0, keepdims=True), 1e-5, axis=0)
    yield _case("ARGMAX", [small], small.argmax(1).astype(np.int32), axis=1)
    yield _case("RFFT2D", [x[None, :64, :128]], np.fft.rfft2(wide[None, :64, :128]).real, 1e-5)

    yield _softmax(x)
    yield _top_k(x, 20)
    q, keys, v = (random.standard_normal(shape, FP32) for shape in ((1, 2, 5, 40), (1, 1, 1100, 40), (1, 1, 1100, 24)))
    for dtype, tolerance in ((FP32, 1e-5), (FP16, 1e-3)):
        q, keys, v = (operand.astype(dtype) for operand in (q, keys, v))
        attended = attention_weights(q, keys, 0.25)[0] @ for_each_head(v, q)
        yield _case("ATTENTION", [q, keys, v], attended, tolerance, scale=0.25)
    halves = [x[None].astype(FP16), x.T[None].astype(FP16)]
    yield _case("MATMUL", halves, halves[0].astype(float) @ halves[1].astype(float), 1e-5, dtype=FP32)
    centred = (small.astype(np.int32) + 128) @ (small.T.astype(np.int32) - 3)
    yield _case("MATMUL", [small[None], small.T[None]], centred, a_zp=-128, b_zp=3)

    image, weights = random.integers(-9, 9, (2, 13, 17, 6), INT8), random.integers(-9, 9, (20, 3, 3, 6), INT8)
    framed = np.pad(image.astype(np.int32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = sliding_window_view(sliding_window_view(framed, 3, 1), 3, 2)
    dense, depthwise = (
        np.einsum("nyxcij,oijc->nyxo", patches, weights),
        np.einsum("nyxcij,ijc->nyxc", patches, weights[0]),
    )
    yield _case("CONV2D", [image, weights], dense + 5, bias=[5], pad=[1] * 4)
    yield _case(
        "DEPTHWISE_CONV2D",
        [image.astype(FP32), weights[0, ..., None].astype(FP32)],
        depthwise,
        1e-6,
        bias=[0],
        pad=[1] * 4,
    )
    between = (image[:, :-1] + image[:, 1:]) / 2
    yield _case(
        "RESIZE",
        [image.astype(FP32)],
        between,
        1e-6,
        scale=(2, 2, 1, 1),
        offset=(1, 0),
        border=(-1, 0),
        mode="BILINEAR",
    )


def _case(kind: str, operands: list[Array], expected: Array, tolerance: float = 0, **options: Any) -> Case:
    builder, inputs = GraphBuilder(), {f"x{number}": array for number, array in enumerate(operands)}
    results = builder.operator(kind, *(builder.input(name, x.shape, x.dtype) for name, x in inputs.items()), **options)
    graph = builder.build(results if isinstance(results, TensorSpec) else results[0])
    return Case(
        f"{kind} of {operands[0].dtype} {list(operands[0].shape)}", graph, inputs, _matches(expected, tolerance)
    )


def _matches(expected: Array, tolerance: float) -> Callable[[Array, bool], bool]:
    """`tolerance` is a share of the largest value. With none, the bits must match."""
    if not tolerance:
        return lambda result, _: result.tobytes() == expected.tobytes()
    return lambda result, _: bool(np.abs(result - expected).max() <= tolerance * np.abs(expected).max())


def _softmax(x: Array) -> Case:
    builder, powers = GraphBuilder(), np.exp(x.astype(np.float64))
    operand = builder.input("x", x.shape)
    raised = builder.exp(builder.sub(operand, builder.reduce_max(operand, axis=1)))
    graph = builder.build(builder.mul(raised, builder.reciprocal(builder.reduce_sum(raised, axis=1))))
    return Case("softmax", fuse(graph), {"x": x}, _matches(powers / powers.sum(1, keepdims=True), 1e-5))


def _top_k(x: Array, k: int) -> Case:
    draft = Draft()
    operand = draft.declare(x.shape, x.dtype, "x")
    graph = draft.graph([operand], [draft.apply("TOPK", operand, k=k)])
    return Case("TOPK", graph, {"x": x}, _matches(np.argsort(-x, stable=True)[:, :k].astype(np.int32), 0))


def _matmul(*operands: Array, frozen: bool) -> Case:
    a, b = operands
    builder = GraphBuilder()
    rhs = builder.constant(b) if frozen else builder.input("b", b.shape)
    graph = builder.build(builder.matmul(builder.input("a", a.shape), rhs))

    def is_right(result: Array, strict: bool) -> bool:
        return result.tobytes() == ascending_sum(a, b).tobytes() if strict else matmul_error(result, a, b) < 1

    name = f"MATMUL {'x'.join(map(str, (*a.shape, b.shape[2])))}{', constant weights' if frozen else ''}"
    return Case(name, graph, {"a": a} if frozen else {"a": a, "b": b}, is_right)
