"""Checks a Graph against TOSA at level 8K."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from heapq import heappop, heappush
from itertools import islice, pairwise
from typing import TypeVar

from vkaccel.errors import InvalidGraphError, UnsupportedError
from vkaccel.graph import dtypes
from vkaccel.graph.ir import Graph, Operator
from vkaccel.graph.rules import RULES, possible_results
from vkaccel.plan.specs import Array, TensorSpec

AnyGraph = TypeVar("AnyGraph", bound=Graph)

MAX_RANK = 6
MAX_TENSOR_BYTES = 2**31 - 1
MAX_NESTING = 6
MAX_OPERATORS = 200_000  # each use of a subgraph counts


def validate(graph: AnyGraph) -> AnyGraph:
    """The same graph with its operators in an order that can run, or an InvalidGraphError."""
    if not graph.outputs and not graph.variables:
        raise InvalidGraphError("the graph has no outputs")
    check_operator_count(sum(1 for _ in islice(graph.all_operators(), MAX_OPERATORS + 1)))
    return _validated(graph, {}, graph.variables, 0)


def check_tensor(spec: TensorSpec) -> None:
    if len(spec.shape) > MAX_RANK:
        raise InvalidGraphError(f"tensor {spec.name!r} has rank {len(spec.shape)}; TOSA allows at most {MAX_RANK}")
    if any(size < 1 for size in spec.shape):
        raise InvalidGraphError(f"tensor {spec} must have fixed sizes of at least 1; export it with static shapes")
    if spec.nbytes > MAX_TENSOR_BYTES:
        raise InvalidGraphError(f"tensor {spec} takes {spec.nbytes:,} bytes; TOSA allows at most {MAX_TENSOR_BYTES:,}")


def check_operator_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise UnsupportedError(f"the model has over {MAX_OPERATORS:,} operators; split it")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InvalidGraphError(f"control flow is nested more than {MAX_NESTING} deep, which TOSA does not allow")


def shape_operands(graph: Graph) -> set[str]:
    """The tensors that serve as shapes."""
    names: set[str] = set()
    for operator in graph.operators:
        roles = RULES[operator.kind].roles if operator.kind in RULES else []
        names.update(name for role, name in zip(roles, operator.inputs, strict=False) if role.type == "shape")
        for inner in operator.subgraphs.values():
            names.update(shape_operands(inner).intersection(inner.captures) if inner.captures else ())
    return names


def with_subgraphs(operator: Operator, change: Callable[[Graph], Graph]) -> Operator:
    changed = {name: change(graph) for name, graph in operator.subgraphs.items()}
    return replace(operator, attributes={**operator.attributes, **changed}) if changed else operator


def _validated(graph: AnyGraph, outer: Mapping[str, Array], variables: Mapping[str, Array], depth: int) -> AnyGraph:
    check_nesting(depth)
    used = {name for operator in graph.operators for name in (*operator.inputs, *operator.outputs)}
    used -= shape_operands(graph)  # the shape of a scalar has no elements
    for spec in (*graph.inputs, *graph.outputs, *(spec for spec in graph.tensors.values() if spec.name in used)):
        check_tensor(spec)
    constants, ordered = graph.constants_within(outer), []
    for operator in _in_running_order(graph):
        if operator.kind in RULES:
            _check_operator(graph, operator, constants, variables)
        ordered.append(with_subgraphs(operator, lambda inner: _validated(inner, constants, variables, depth + 1)))
    return replace(graph, operators=tuple(ordered))


def _check_operator(
    graph: Graph, operator: Operator, constants: Mapping[str, Array], variables: Mapping[str, Array]
) -> None:
    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise InvalidGraphError(f"{operator}: {problem}")

    try:
        options = possible_results(operator, [graph.tensors[name] for name in operator.inputs], constants, variables)
    except UnsupportedError:  # admission reports it, once the whole graph is known to be valid
        return
    require(
        len(operator.outputs) == len(options[0]), f"gives {len(options[0])} results, but has {len(operator.outputs)}"
    )
    for name, choices in zip(operator.outputs, zip(*options, strict=True), strict=True):
        result, shape, allowed = graph.tensors[name], choices[0][0], tuple(dict.fromkeys(dtype for _, dtype in choices))
        require(result.shape == shape, f"the result is declared {list(result.shape)}, but must be {list(shape)}")
        require(result.dtype in allowed, f"the result is declared {result.dtype}, but must be {dtypes.names(allowed)}")


def _in_running_order(graph: Graph) -> tuple[Operator, ...]:
    """Keeps the given order wherever the data flow allows, and always among the users of variables."""
    producers = _producers(graph)
    for spec in graph.outputs:
        if spec.name not in producers:
            raise InvalidGraphError(f"nothing gives the graph's output {spec.name!r} a value")

    waiting_for = [0] * len(graph.operators)
    consumers: list[list[int]] = [[] for _ in graph.operators]
    for earlier, later in pairwise(index for index, operator in enumerate(graph.operators) if operator.stateful):
        waiting_for[later] += 1
        consumers[earlier].append(later)
    for index, operator in enumerate(graph.operators):
        for name in operator.reads:
            if name not in producers:
                raise InvalidGraphError(f"{operator}: nothing gives its operand {name!r} a value")
            if (producer := producers[name]) is not None:
                waiting_for[index] += 1
                consumers[producer].append(index)

    ready = [index for index, count in enumerate(waiting_for) if count == 0]
    ordered = []
    while ready:
        index = heappop(ready)
        ordered.append(graph.operators[index])
        for consumer in consumers[index]:
            waiting_for[consumer] -= 1
            if waiting_for[consumer] == 0:
                heappush(ready, consumer)
    for operator, count in zip(graph.operators, waiting_for, strict=True):
        if count:
            raise InvalidGraphError(f"{operator} depends on a cycle of operators")
    return tuple(ordered)


def _producers(graph: Graph) -> dict[str, int | None]:
    """The index of the operator that writes each tensor; None for those that are given."""
    given = [(name, None) for name in (*(spec.name for spec in graph.inputs), *graph.constants, *graph.captures)]
    written = [(name, index) for index, operator in enumerate(graph.operators) for name in operator.outputs]
    producers: dict[str, int | None] = {}
    for name, index in (*given, *written):
        if name in producers:
            raise InvalidGraphError(f"tensor {name!r} is given a value twice")
        producers[name] = index
    return producers
