"""Runs, once, the arithmetic that does not depend on an input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from vkaccel.files import spooled
from vkaccel.graph.ir import Graph
from vkaccel.graph.pruning import drop_dead_operators
from vkaccel.graph.rules import RULES
from vkaccel.plan.specs import Array, TensorSpec

Evaluator: TypeAlias = Callable[[Graph], Mapping[str, Array]]

# Lowering applies these to constants on the host.
_ON_HOST = {"IDENTITY", "PAD", "RESHAPE", "REVERSE", "SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE"}
# A result that is larger than this, and many times its operands, is cheaper to compute than to keep.
_MODEST_BYTES, _MOST_GROWTH = 2**20, 8
# About this much is folded at a time, so that memory does not grow with the model.
_GROUP_BYTES = 2**25


def stand_ins(graph: Graph) -> dict[str, Array]:
    """An Evaluator for a plan that will not run. The values differ, since equal constants would be merged."""
    random = np.random.default_rng(0)
    return {
        spec.name: np.frombuffer(random.bytes(spec.nbytes), spec.dtype).reshape(spec.shape) for spec in graph.outputs
    }


def fold_constants(graph: Graph, evaluate: Evaluator) -> Graph:
    known, computed = set(graph.constants), set[str]()
    folded, kept = [], []
    for operator in graph.operators:
        taken, given = (
            sum(graph.tensors[name].nbytes for name in names) for names in (operator.inputs, operator.outputs)
        )
        modest = given <= max(_MODEST_BYTES, _MOST_GROWTH * taken)
        # A bad index or divisor is an error of the run that meets it, and a branch may never be taken.
        pure = not (operator.stateful or operator.subgraphs or RULES[operator.kind].faults)
        if modest and pure and known.issuperset(operator.inputs):
            known.update(operator.outputs)
            folded.append(operator)
            if operator.kind not in _ON_HOST or computed.intersection(operator.inputs):
                computed.update(operator.outputs)
                continue
        kept.append(operator)
    used = [*(name for operator in kept for name in operator.reads), *(spec.name for spec in graph.outputs)]
    wanted = tuple(graph.tensors[name] for name in dict.fromkeys(used) if name in computed)
    if not wanted:
        return graph
    foldable = Graph(graph.tensors, graph.constants, tuple(folded), (), ())
    parts = (evaluate(drop_dead_operators(replace(foldable, outputs=group))) for group in _in_groups(wanted))
    arrays = (part[name] for part in parts for name in part)
    values = dict(zip((spec.name for spec in wanted), spooled(arrays, sum(x.nbytes for x in wanted)), strict=True))
    return replace(graph, constants={**graph.constants, **values}, operators=tuple(kept))


def _in_groups(specs: Sequence[TensorSpec]) -> Iterator[tuple[TensorSpec, ...]]:
    first = total = 0
    for end, spec in enumerate(specs, start=1):
        total += spec.nbytes
        if total >= _GROUP_BYTES or end == len(specs):
            yield tuple(specs[first:end])
            first, total = end, 0
