"""Checks the graphs that the ONNX importer writes, by the rules that check TOSA's.

They may have types and sizes that TOSA does not allow, so this covers their data flow and their results' shapes.
Their operands broadcast as in NumPy, and a window operator makes as many windows as its result declares.
"""

from dataclasses import replace
from functools import wraps

import numpy as np

from vkaccel.formats.onnx.model import OnnxModel
from vkaccel.graph.ir import Graph
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import Call
from vkaccel.graph.validate import _in_running_order
from vkaccel.lowering.operators.elementwise import FORMULAS
from vkaccel.plan.sizes import Span, hint


def at_present_sizes(thing):
    """A Symbolic size would take each of these checks for a guard of the plan."""
    if isinstance(thing, Graph):
        tensors = {name: spec._replace(shape=at_present_sizes(spec.shape)) for name, spec in thing.tensors.items()}
        inputs, outputs = (tuple(tensors[x.name] for x in specs) for specs in (thing.inputs, thing.outputs))
        operators = tuple(replace(x, attributes=at_present_sizes(dict(x.attributes))) for x in thing.operators)
        return replace(thing, tensors=tensors, operators=operators, inputs=inputs, outputs=outputs)
    if isinstance(thing, Span):
        return Span(hint(thing.start), hint(thing.size), hint(thing.step))
    if isinstance(thing, dict):
        return {name: at_present_sizes(value) for name, value in thing.items()}
    return tuple(map(at_present_sizes, thing)) if isinstance(thing, tuple | list) else hint(thing)


def with_rank(spec, rank):
    return spec._replace(shape=(1,) * (rank - len(spec.shape)) + spec.shape)


def check(graph, outer):
    assert _in_running_order(graph) == graph.operators
    constants = {**outer, **graph.constants}
    for operator in graph.operators:
        rule, operands = RULES[operator.kind], [graph.tensors[name] for name in operator.inputs]
        roles = rule.roles_for(len(operands))
        assert roles is not None, f"{operator} has {len(operands)} operands"
        declared = [graph.tensors[name].shape for name in operator.outputs]
        if "stride" in operator.attributes:
            assert len(declared[0]) == len(operands[0].shape) and declared[0][0] == operands[0].shape[0], str(operator)
            continue
        if operator.kind in FORMULAS:
            operands = [
                x if role.constant else with_rank(x, len(declared[0])) for x, role in zip(operands, roles, strict=True)
            ]
        inferred = rule.infer(Call(operator, roles, operands, constants, {}))
        shapes = [spec.shape for spec in inferred] if isinstance(inferred, list) else [inferred] * len(declared)
        assert declared == shapes, f"{operator} is declared {declared}, but gives {shapes}"
        if operator.kind == "SIZES":
            constants[operator.outputs[0]] = np.reshape(operator.attributes["elements"], declared[0])
        for inner in operator.subgraphs.values():
            check(inner, constants)


def check_every_import():
    if hasattr(imported := OnnxModel.graph, "__wrapped__"):
        return

    @wraps(imported)
    def checked(*arguments):
        graph = imported(*arguments)
        try:
            check(at_present_sizes(graph), {})
        except Exception as error:  # or a test of a refusal might take it for one
            raise AssertionError(f"the importer wrote an invalid graph: {error}") from error
        return graph

    OnnxModel.graph = checked
