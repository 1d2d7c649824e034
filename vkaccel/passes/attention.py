"""Finds attention that is spelled out as MATMUL, softmax and MATMUL, and makes it one ATTENTION."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkaccel.graph.attention_shapes import MAX_HEAD_SIZE
from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import FP32, REALS
from vkaccel.graph.ir import Graph, Operator
from vkaccel.plan.sizes import is_static, same, same_shape
from vkaccel.plan.specs import DType, TensorSpec


class _Unlike(Exception):
    """The operators before a MATMUL are not attention."""


@dataclass
class _Scores:
    """q @ keys * scale + bias, where the mask keeps it."""

    q: TensorSpec
    keys: TensorSpec  # transposed
    product: tuple[int, ...]  # [matrices, queries, keys]
    dtype: DType  # that the scores are rounded to
    shape: tuple[int, ...] | None = None  # that the bias and the mask broadcast to
    scale: float = 1.0
    bias: TensorSpec | None = None
    mask: TensorSpec | None = None
    inverted: bool = False  # the mask drops where it is true
    guarded: bool = False  # weights that are NaN become zeros

    @property
    def dim(self) -> int:
        return self.q.size // math.prod(self.product[:2])


def fuse_attention(graph: Graph) -> Graph:
    """It leaves the operators that it replaces dead."""
    matcher, draft = _Matcher(graph), Draft(graph)
    for operator in graph.operators:
        if operator.kind == "MATMUL" and (scores := matcher.scores_before(operator)):
            _attend(draft, scores, graph.tensors[operator.inputs[1]], graph.tensors[operator.outputs[0]])
        else:
            draft.operators.append(operator)
    return replace(graph, tensors=draft.tensors, constants=draft.constants, operators=tuple(draft.operators))


def _attend(draft: Draft, scores: _Scores, values: TensorSpec, result: TensorSpec) -> None:
    draft.stem = result.name
    heads = (1, 1, *(scores.shape or result.shape)[:-2])[-2:]
    (_, tokens, count), dim = scores.product, scores.dim
    q, keys = draft.reshaped(scores.q, (*heads, tokens, dim)), draft.reshaped(scores.keys, (*heads, dim, count))
    v = draft.reshaped(values, (*heads, *values.shape[1:]))
    k = draft.apply("TRANSPOSE", keys, perms=(0, 1, 3, 2))
    mask = draft.apply("LOGICAL_NOT", scores.mask) if scores.inverted else scores.mask
    options: dict[str, Any] = {"scale": scores.scale, "spelled_out": True, "score_type": scores.dtype}
    out, lse = draft.apply_all("ATTENTION", q, k, v, scores.bias, mask, dtype=result.dtype, **options)
    if scores.guarded:
        zero, least = (draft.constant(np.full((1,) * 4, *fill)) for fill in ((0, out.dtype), (-np.inf, lse.dtype)))
        out = draft.apply("SELECT", draft.apply("GREATER", draft.reshaped(lse, (*lse.shape, 1)), least), out, zero)
    draft.reshaped(out, result.shape, result.name)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._members = graph, set[Operator]()
        self._producers = {name: operator for operator in graph.operators for name in operator.outputs}
        self._users = defaultdict[str, set[Operator | None]](set, {spec.name: {None} for spec in graph.outputs})
        for operator in graph.operators:
            for name in operator.reads:
                self._users[name].add(operator)

    def scores_before(self, product: Operator) -> _Scores | None:
        weights, values = (self._graph.tensors[name] for name in product.inputs[:2])
        self._members = set()
        try:
            softmax, guarded = self._unguarded(self._unrounded(weights.name))
            cast = self._softmax_operand(self._uncast(softmax), weights.shape[-1])
            operand = self._uncast(cast)
            around = set(self._members)
            scores = replace(self._scores(operand), guarded=guarded)
        except _Unlike:
            return None
        scored = (self._graph.tensors[member.outputs[0]] for member in self._members - around)
        inside = {member.outputs[0] for member in self._members}
        operands = (scores.q, scores.keys, values, scores.bias, scores.mask)
        suits = (
            all(self._users[name] <= {product, *self._members} for name in inside)
            and not any(spec.name in inside for spec in operands if spec)
            and all(spec.dtype == scores.dtype for spec in scored)
            and weights.dtype == scores.q.dtype
            and scores.q.dtype in REALS
            and same_shape(weights.shape, scores.product)
            and all(is_static(dim) and dim <= MAX_HEAD_SIZE for dim in (scores.dim, values.shape[2]))
            and (scores.shape is None or (same_shape(scores.shape[-2:], weights.shape[1:]) and len(scores.shape) <= 4))
        )
        narrowest = min(scores.dtype, self._graph.tensors[cast].dtype, key=lambda dtype: dtype.itemsize)
        return replace(scores, dtype=narrowest) if suits else None

    def _take(self, name: str, *kinds: str) -> Operator:
        """The operator that gives a tensor, before any reshapes. It becomes a member."""
        while (operator := self._producers.get(name)) and operator.kind in ("RESHAPE", "IDENTITY"):
            self._members.add(operator)
            name = operator.inputs[0]
        if operator is None or operator.kind not in kinds:
            raise _Unlike
        self._members.add(operator)
        return operator

    def _kind(self, name: str) -> str:
        return self._producers[name].kind if name in self._producers else ""

    def _unrounded(self, name: str) -> str:
        """ONNX's weights are in FP32 until the second MATMUL takes them."""
        operator = self._take(name, "SELECT", "MUL", "CONVERT")
        return operator.inputs[0] if operator.kind == "CONVERT" else operator.outputs[0]

    def _unguarded(self, name: str) -> tuple[str, bool]:
        """PyTorch exports its softmax as Where(IsNaN(p), 0, p)."""
        operator = self._take(name, "SELECT", "MUL", "CONVERT")
        if operator.kind != "SELECT":
            return operator.outputs[0], False
        condition, zero, weights = operator.inputs
        is_number, true = self._take(condition, "BITWISE_XOR").inputs
        if (self._take(is_number, "EQUAL").inputs, self._number(true), self._number(zero)) != ((weights,) * 2, 1, 0):
            raise _Unlike
        return weights, True

    def _uncast(self, name: str) -> str:
        """A model may cast around its softmax, to work it out in FP32."""
        while self._kind(name) == "CONVERT" and self._graph.tensors[name].dtype in REALS:
            name = self._take(name, "CONVERT").inputs[0]
        return name

    def _require_total(self, name: str, kind: str, terms: str, length: int) -> None:
        total, shape = self._take(name, kind), self._graph.tensors[terms].shape
        along_rows = total.attributes["axis"] == len(shape) - 1 and same(shape[-1], length)
        if not (
            total.inputs[0] == terms and along_rows and same_shape(self._graph.tensors[name].shape, (*shape[:-1], 1))
        ):
            raise _Unlike

    def _softmax_operand(self, name: str, length: int) -> str:
        powers, factor = sorted(self._take(name, "MUL").inputs[:2], key=lambda each: self._kind(each) == "RECIPROCAL")
        if self._kind(factor) != "RECIPROCAL" or self._kind(powers) != "EXP":
            raise _Unlike
        self._require_total(self._take(factor, "RECIPROCAL").inputs[0], "REDUCE_SUM", powers, length)
        x, largest = self._take(self._take(powers, "EXP").inputs[0], "SUB").inputs
        self._require_total(largest, "REDUCE_MAX", x, length)
        return x

    def _scores(self, name: str, depth: int = 0) -> _Scores:
        """Scaling must come first, since it would change a bias too."""
        operator, tensors = (
            self._take(name, "MATMUL", *("ADD", "DIV", "MUL", "SELECT") * (depth < 4)),
            self._graph.tensors,
        )
        if operator.kind == "MATMUL":
            (q, q_scale), (keys, key_scale) = map(self._unscaled, operator.inputs[:2])
            return _Scores(q, keys, *tensors[operator.outputs[0]][1:], scale=q_scale * key_scale)
        result, first, members = tensors[operator.outputs[0]], int(operator.kind == "SELECT"), set(self._members)
        pair = operator.inputs[first : first + 2]
        for inner, other in (pair, pair[::-1]):
            try:
                self._members = set(members)
                scores = self._scores(inner, depth + 1)
            except _Unlike:
                continue
            number = self._number(other)
            if not all(
                same_shape(shape, result.shape) for shape in (tensors[inner].shape, scores.shape or result.shape)
            ):
                continue
            if operator.kind == "DIV":
                number = 1 / number if number and inner == pair[0] else np.nan
            if operator.kind in ("MUL", "DIV") and scores.shape is None and abs(scores.scale * number) < 1e30:
                return replace(scores, scale=scores.scale * number)
            if operator.kind == "ADD" and scores.bias is None:
                return replace(scores, shape=result.shape, bias=tensors[other])
            if operator.kind == "SELECT" and scores.mask is None and number == -np.inf:
                return replace(scores, shape=result.shape, mask=tensors[operator.inputs[0]], inverted=other == pair[0])
        raise _Unlike

    def _unscaled(self, name: str) -> tuple[TensorSpec, float]:
        """A tensor with the same elements but for a factor, which it gives too."""
        source, tensors = name, self._graph.tensors
        while self._kind(source) == "RESHAPE":
            source = self._producers[source].inputs[0]
        if self._kind(source) == "MUL" and tensors[source].dtype == FP32:
            x, factor = self._producers[source].inputs[:2]
            if 1e-9 < self._number(factor) < 1e9:
                return tensors[x], self._number(factor)
        return tensors[name], 1.0

    def _number(self, name: str) -> float:
        """NaN unless the tensor is one constant."""
        values = self._graph.constants.get(name)
        return float(values.item()) if values is not None and values.size == 1 else np.nan
