"""Removes what no output needs."""

from dataclasses import replace

from vkaccel.graph.ir import Graph
from vkaccel.graph.validate import with_subgraphs


def drop_dead_operators(graph: Graph) -> Graph:
    needed = {spec.name for spec in graph.outputs}
    live = []
    for operator in reversed(graph.operators):
        if operator.stateful or needed.intersection(operator.outputs):
            live.append(with_subgraphs(operator, drop_dead_operators))
            needed.update(operator.reads)
    return replace(graph, operators=tuple(reversed(live)))
