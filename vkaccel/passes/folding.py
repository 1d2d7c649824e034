"""Runs, once, the arithmetic that does not depend on an input."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import Graph
from vkaccel.graph.rules import RULES
from vkaccel.passes.simplify import drop_dead_operators

Evaluator: TypeAlias = Callable[[Graph], Mapping[str, Array]]

# Lowering applies these to constants on the host.
_ON_HOST = {"IDENTITY", "PAD", "RESHAPE", "REVERSE", "SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE"}
# A result that is larger than this, and many times its operands, is cheaper to compute than to keep.
_MODEST_BYTES, _MOST_GROWTH = 2**20, 8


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
    values = evaluate(drop_dead_operators(Graph(graph.tensors, graph.constants, tuple(folded), (), wanted)))
    return replace(graph, constants={**graph.constants, **values}, operators=tuple(kept))
