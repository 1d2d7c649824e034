"""Control flow, which the host steers from stage to stage, and variables."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from vkaccel.graph.ir import Graph
from vkaccel.lowering.operators.copying import copied, copy
from vkaccel.lowering.operators.elementwise import evaluate
from vkaccel.lowering.planner import Node, OpenStage, Planner
from vkaccel.lowering.views import View

Inliner: TypeAlias = Callable[[Graph, Sequence[View]], list[View]]  # lowers a subgraph, and gives its outputs


def cond_if(node: Node, inline: Inliner) -> list[View]:
    planner, (condition, *operands) = node.planner, node.inputs
    results = [planner.scratch(*spec) for spec in node.results]

    def branch(name: str) -> OpenStage:
        for value, result in zip(inline(node.attribute(name), operands), results, strict=True):
            copy(planner, value, result)
        return planner.next_stage()

    decision = _decide(planner, condition)
    taken = branch("then_graph")
    decision.otherwise, taken.then = taken.then, branch("else_graph").then
    return results


def while_loop(node: Node, inline: Inliner) -> list[View]:
    planner = node.planner
    carried = [copied(planner, view) for view in node.inputs]
    start = planner.next_stage().then
    decision = _decide(planner, inline(node.attribute("cond_graph"), carried)[0])

    changed = [
        (new, old)
        for new, old in zip(inline(node.attribute("body_graph"), carried), carried, strict=True)
        if new.storage is not old.storage or not _is_all_of(new, old)
    ]
    # A new value that is a view of an old one must be set aside before any old one is overwritten.
    overwritten = {old.storage for _, old in changed}
    for new, old in [(copied(planner, new) if new.storage in overwritten else new, old) for new, old in changed]:
        copy(planner, new, old)
    body = planner.next_stage()
    decision.otherwise, body.then = body.then, start
    return carried


def _is_all_of(view: View, carried: View) -> bool:
    return view.fills_storage and view.dtype == carried.dtype


def _decide(planner: Planner, condition: View) -> OpenStage:
    evaluate(planner, condition.transposed(()), planner.status.transposed(()))
    return planner.next_stage()


def variable_read(node: Node) -> View:
    """A copy, since a later write must not change it."""
    return copied(node.planner, node.planner.variables[node.attribute("name")][0])


def variable_write(node: Node) -> list[View]:
    copy(node.planner, node.inputs[0], node.planner.variables[node.attribute("name")][0])
    return []
