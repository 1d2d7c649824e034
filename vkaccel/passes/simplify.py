"""Rewrites that remove operators."""

from collections.abc import Hashable
from dataclasses import replace

from vkaccel.graph.ir import Graph, Operator

# Exporters give each operator its own copy of a zero-point or a shape. Larger constants are not compared.
_SETTING_BYTES = 128


def merge_duplicates(graph: Graph) -> Graph:
    """Operators use the first of several equal results, which leaves the others dead unless they are outputs."""
    firsts: dict[Hashable, tuple[str, ...]] = {}
    same: dict[str, str] = {}
    for name, values in graph.constants.items():
        if values.nbytes <= _SETTING_BYTES:
            (same[name],) = firsts.setdefault((values.dtype, values.shape, values.tobytes()), (name,))
    operators = []
    for old in graph.operators:
        operators.append(new := replace(old, inputs=tuple(same.get(name, name) for name in old.inputs)))
        if not (new.stateful or new.subgraphs):
            # An imported operator's attributes need not settle its results' shapes.
            key = (
                new.kind,
                new.inputs,
                _key(tuple(new.attributes.items())),
                *(graph.tensors[name][1:] for name in new.outputs),
            )
            same.update(zip(new.outputs, firsts.setdefault(key, new.outputs), strict=True))
    return replace(graph, operators=tuple(operators))


def _key(attribute: object) -> Hashable:
    """It tells 0.0 from -0.0, and two Symbolic sizes apart even while their values are equal."""
    if isinstance(attribute, tuple | list):
        return tuple(map(_key, attribute))
    return attribute.hex() if isinstance(attribute, float) else attribute


def drop_divisor_checks(graph: Graph) -> Graph:
    """An INTDIV by a constant with no zero cannot fail, so it becomes a DIV, which folds and fuses."""

    def is_safe(operator: Operator) -> bool:
        divisor = graph.constants.get(operator.inputs[1]) if operator.kind == "INTDIV" else None
        return divisor is not None and bool(divisor.all())

    operators = (replace(operator, kind="DIV") if is_safe(operator) else operator for operator in graph.operators)
    return replace(graph, operators=tuple(operators))


def join_reshapes(graph: Graph) -> Graph:
    """A RESHAPE reads past another, which might need a copy that the two together do not."""
    sources: dict[str, str] = {}
    operators = []
    for operator in graph.operators:
        if operator.kind == "RESHAPE":
            source = sources[operator.outputs[0]] = sources.get(operator.inputs[0], operator.inputs[0])
            operator = replace(operator, inputs=(source, operator.inputs[1]))
        operators.append(operator)
    return replace(graph, operators=tuple(operators))


def absorb_pads(graph: Graph) -> Graph:
    """A convolution does its own padding, if the PAD before it adds only a border of its zero-point."""
    pads = {operator.outputs[0]: operator for operator in graph.operators if operator.kind == "PAD"}

    def absorbing(operator: Operator) -> Operator:
        if operator.kind not in ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D") or operator.inputs[0] not in pads:
            return operator
        source, *settings = pads[operator.inputs[0]].inputs
        padding, fill, zero_point = (graph.constants.get(name) for name in (*settings, operator.inputs[3]))
        if padding is None or fill is None or fill != zero_point or padding[:2].any() or padding[-2:].any():
            return operator
        pad = tuple(map(sum, zip(padding[2:-2].tolist(), operator.attributes["pad"], strict=True)))
        return replace(operator, inputs=(source, *operator.inputs[1:]), attributes={**operator.attributes, "pad": pad})

    return replace(graph, operators=tuple(map(absorbing, graph.operators)))
