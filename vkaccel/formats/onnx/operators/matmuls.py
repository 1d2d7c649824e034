"""MatMul, Gemm and Einsum."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vkaccel.errors import TooLargeError
from vkaccel.formats.onnx.operators.registry import Call, translates
from vkaccel.formats.onnx.precision import widened
from vkaccel.formats.onnx.values import Value, emit, full
from vkaccel.graph.dtypes import FP32, INT32
from vkaccel.plan.sizes import Span, broadcast_shapes, same
from vkaccel.plan.specs import DType

_MOST_TERMS = 2**27


def multiplied(a: Value, b: Value, dtype: DType, zero_points: Sequence[int] = (0, 0)) -> Value:
    """As NumPy's matmul. Integers narrower than 32 bits must, less their zero-points, be below 256 in size."""
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    batch, k = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if k == 0 or 0 in shape:
        return full(shape, 0, dtype)
    a, b = a if a.rank > 1 else a.reshape(1, k), b if b.rank > 1 else b.reshape(k, 1)
    if same(math.prod(b.shape[:-2]), 1):
        a, b = a.reshape(1, -1, k), b.reshape(1, k, -1)
    else:
        a, b = (x.expand((*batch, 1, 1)).reshape(-1, *x.shape[-2:]) for x in (a, b))
    if not a.is_float and a.dtype.itemsize >= 4:  # the matrix kernels multiply small integers only
        if a.size * b.shape[2] > _MOST_TERMS:
            raise TooLargeError(f"a matmul of {a.dtype} can have {_MOST_TERMS:,} terms at most; use floats or int8")
        return (a.reshape(*a.shape, 1) * b.reshape(-1, 1, *b.shape[1:])).reduce("SUM", [2]).reshape(*shape)
    settings = [np.array([zero], x.dtype) for zero, x in zip(zero_points, (a, b), strict=True)]
    return emit("MATMUL", [a, b], (*a.shape[:2], b.shape[2]), dtype, settings=settings).reshape(*shape)


@translates("MatMul")
def matmul(a: Value, b: Value, *, call: Call) -> Value:
    return multiplied(a, b, call.sum_type(a.dtype))


@translates("Gemm")
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value | None:
    if (a.rank, b.rank) != (2, 2) or not (a.is_float or (alpha == int(alpha) and beta == int(beta))):
        return None
    a, b = (x.transpose((1, 0) if flag else (0, 1)) for x, flag in ((a, transA), (b, transB)))
    product = multiplied(a, b, FP32 if a.is_float else a.dtype) * alpha
    return product if c is None or beta == 0 else product + widened(c) * beta


@translates("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """Multiplies from left to right, and sums over each label as soon as nothing later has it."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(given.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term)
    spread = sorted((label for label in counts if label.isdigit()), key=int, reverse=True)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = (
        _labels(wanted, len(wanted.replace("...", "")) + len(spread) * ("..." in wanted)) if arrow else spread + once
    )
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"the output of {equation!r} must have labels of the operands, each once")

    dtype = operands[0].dtype
    wide = [widened(x) if x.is_float or x.dtype.itemsize >= 4 else x.cast(INT32) for x in operands]
    x, labels = _diagonal(wide[0], terms[0])
    for number in range(1, len(operands)):
        later = {*output, *(label for term in terms[number + 1 :] for label in term)}
        x, labels = _contracted(x, labels, *_diagonal(wide[number], terms[number]), later)
    x, labels = _summed(x, labels, set(output))
    result = x.transpose([labels.index(label) for label in output])
    return result if result.is_float else result.cast(dtype)


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last."""
    before, dots, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not dots) or not all(map(str.isalpha, before + after)):
        raise ValueError(f"{term!r} does not describe a tensor of rank {rank}")
    return [*before, *map(str, reversed(range(spare))), *after]


def _diagonal(x: Value, labels: list[str]) -> tuple[Value, list[str]]:
    for label in (label for label, count in Counter(labels).items() if count > 1):
        repeated, others = (
            [axis for axis, own in enumerate(labels) if (own == label) == flag] for flag in (True, False)
        )
        size, flat = x.shape[repeated[0]], x.transpose(others + repeated)
        flat = flat.reshape(*flat.shape[: len(others)], size ** len(repeated))
        x = flat.part(-1, Span(0, size, int(sum(size**power for power in range(len(repeated))))))
        labels = [*(labels[axis] for axis in others), label]
    return x, labels


def _summed(x: Value, labels: list[str], kept: set[str]) -> tuple[Value, list[str]]:
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.reduce("SUM", gone, keep=False), [label for label in labels if label in kept]


def _contracted(
    a: Value, a_labels: list[str], b: Value, b_labels: list[str], later: set[str]
) -> tuple[Value, list[str]]:
    a, a_labels = _summed(a, a_labels, {*later, *b_labels})
    b, b_labels = _summed(b, b_labels, {*later, *a_labels})
    sizes = dict(zip(a_labels, a.shape, strict=True))
    sizes |= {x: broadcast_shapes([sizes.get(x, 1)], [size])[0] for x, size in zip(b_labels, b.shape, strict=True)}
    batch, inner = ([x for x in a_labels if x in b_labels and (x in later) == flag] for flag in (True, False))
    rows, columns = [x for x in a_labels if x not in b_labels], [x for x in b_labels if x not in a_labels]

    def matrices(x: Value, labels: list[str], *groups: list[str]) -> Value:
        ordered = x.expand([sizes[own] for own in labels]).transpose([labels.index(own) for g in groups for own in g])
        return ordered.reshape(*(math.prod(sizes[label] for label in group) for group in groups))

    product = multiplied(
        matrices(a, a_labels, batch, rows, inner), matrices(b, b_labels, batch, inner, columns), a.dtype
    )
    return product.reshape(*(sizes[label] for label in batch + rows + columns)), batch + rows + columns
