"""Checks a Graph against TOSA at level 8K."""

from dataclasses import replace
from heapq import heappop, heappush

from vkaccel.errors import InvalidGraphError
from vkaccel.graph import dtypes
from vkaccel.graph.ir import Graph, Operator, TensorSpec
from vkaccel.graph.rules import RULES, Call, infer

MAX_RANK = 6
MAX_TENSOR_BYTES = 2**31 - 1


def validate(graph: Graph) -> Graph:
    """The same graph with its operators in an order that can run, or an InvalidGraphError."""
    for spec in graph.tensors.values():
        check_tensor(spec)
    if not graph.outputs:
        raise InvalidGraphError("the graph has no outputs")
    ordered = _in_running_order(graph)
    for operator in ordered:
        if operator.kind in RULES:
            _check_operator(graph, operator)
    return replace(graph, operators=ordered)


def check_tensor(spec: TensorSpec) -> None:
    if len(spec.shape) > MAX_RANK:
        raise InvalidGraphError(f"tensor {spec.name!r} has rank {len(spec.shape)}; TOSA allows at most {MAX_RANK}")
    if any(size < 1 for size in spec.shape):
        raise InvalidGraphError(f"tensor {spec} must have fixed sizes of at least 1; export it with static shapes")
    if spec.nbytes > MAX_TENSOR_BYTES:
        raise InvalidGraphError(f"tensor {spec} takes {spec.nbytes:,} bytes; TOSA allows at most {MAX_TENSOR_BYTES:,}")


def _check_operator(graph: Graph, operator: Operator) -> None:
    call = Call(operator, [graph.tensors[name] for name in operator.inputs], graph.constants)
    call.require(len(operator.outputs) == 1, f"gives one result, but has {len(operator.outputs)}")
    shape, allowed = infer(call)
    result = graph.tensors[operator.outputs[0]]
    call.require(result.shape == shape, f"the result is declared {list(result.shape)}, but must be {list(shape)}")
    call.require(result.dtype in allowed, f"the result is declared {result.dtype}, but must be {dtypes.names(allowed)}")


def _in_running_order(graph: Graph) -> tuple[Operator, ...]:
    """Keeps the given order wherever the data flow allows."""
    producers = _producers(graph)
    for spec in graph.outputs:
        if spec.name not in producers:
            raise InvalidGraphError(f"nothing gives the graph's output {spec.name!r} a value")

    waiting_for = [0] * len(graph.operators)
    consumers: list[list[int]] = [[] for _ in graph.operators]
    for index, operator in enumerate(graph.operators):
        for name in operator.inputs:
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
    """The index of the operator that writes each tensor; None for inputs and constants."""
    given = [(name, None) for name in (*(spec.name for spec in graph.inputs), *graph.constants)]
    written = [(name, index) for index, operator in enumerate(graph.operators) for name in operator.outputs]
    producers: dict[str, int | None] = {}
    for name, index in (*given, *written):
        if name in producers:
            raise InvalidGraphError(f"tensor {name!r} is given a value twice")
        producers[name] = index
    return producers
