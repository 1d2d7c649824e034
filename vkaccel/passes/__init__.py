"""Rewrites from Graph to Graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vkaccel.errors import InputError
from vkaccel.graph.arrays import conformed
from vkaccel.graph.ir import Graph
from vkaccel.graph.pruning import drop_dead_operators
from vkaccel.graph.validate import validate, with_subgraphs
from vkaccel.passes.attention import fuse_attention
from vkaccel.passes.folding import Evaluator, fold_constants
from vkaccel.passes.fusion import fuse, skip_widening
from vkaccel.passes.simplify import absorb_pads, drop_divisor_checks, join_reshapes, merge_duplicates


def prepare(graph: Graph, constants: Mapping[str, Any] | None = None) -> Graph:
    """A graph that is valid and ready for lowering."""
    graph = validate(graph if constants is None else freeze_inputs(graph, constants))
    return drop_dead_operators(replace(graph, outputs=tuple(dict.fromkeys(graph.outputs))))


def optimize(graph: Graph, evaluate: Evaluator | None, strict: bool = False) -> Graph:
    """`graph` is prepared and admitted. `evaluate` runs a graph that has no inputs; None folds nothing."""
    graph = drop_divisor_checks(graph)
    graph = graph if evaluate is None else fold_constants(graph, evaluate)

    def optimized(inner: Graph) -> Graph:
        # The constants that a subgraph captures become its own, so that it can fold them too.
        constants = inner.constants_within(graph.constants)
        captures = tuple(name for name in inner.captures if name not in constants)
        return optimize(replace(inner, constants=constants, captures=captures), evaluate, strict)

    graph = replace(graph, operators=tuple(with_subgraphs(operator, optimized) for operator in graph.operators))
    graph = drop_dead_operators(absorb_pads(skip_widening(merge_duplicates(graph))))
    return fuse(drop_dead_operators(join_reshapes(graph if strict else fuse_attention(graph))))


def freeze_inputs(graph: Graph, values: Mapping[str, Any]) -> Graph:
    inputs = {spec.name: spec for spec in graph.inputs}
    frozen = {}
    for name, value in values.items():
        if name not in inputs:
            raise InputError(f"constant {name!r} is not an input of the graph, whose inputs are {list(inputs)}")
        frozen[name] = conformed(value, inputs[name].shape, inputs[name].dtype, f"constant {name!r}")
    remaining = tuple(spec for spec in graph.inputs if spec.name not in frozen)
    return replace(graph, constants={**graph.constants, **frozen}, inputs=remaining)
