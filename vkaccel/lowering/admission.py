"""Refuses a valid graph that this version cannot run on any device."""

from collections import Counter
from collections.abc import Mapping

from vkaccel.errors import UnsupportedError
from vkaccel.graph.ir import Graph, Operator
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import not_constant
from vkaccel.plan.specs import Array


def admit(graph: Graph) -> None:
    missing = Counter(_title(operator) for operator in graph.all_operators() if operator.kind not in RULES)
    if missing:
        found = ", ".join(
            f"{title} ({count} times)" if count > 1 else title for title, count in sorted(missing.items())
        )
        raise UnsupportedError(
            f"this version cannot run {found}; export the model with the operators of TOSA 1.0 alone"
        )
    _require_constants(graph, {})


def _title(operator: Operator) -> str:
    if operator.kind != "CUSTOM":
        return operator.kind
    return f"CUSTOM {operator.attributes['operator_name']!r} of domain {operator.attributes['domain_name']!r}"


def _require_constants(graph: Graph, outer: Mapping[str, Array]) -> None:
    constants = graph.constants_within(outer)
    for operator in graph.operators:
        for role, name in zip(RULES[operator.kind].roles, operator.inputs, strict=False):
            if role.constant and name not in constants:
                raise not_constant(operator, role.name, name)
        for inner in operator.subgraphs.values():
            _require_constants(inner, constants)
