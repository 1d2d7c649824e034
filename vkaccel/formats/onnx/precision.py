"""Where FP16 and BF16 values are rounded.

Arithmetic on them is done in FP32, and its results stay in FP32, or a spelled-out RMSNorm would overflow at 256.
Such a result is a Value of FP32 that remembers its `declared` type. It is rounded to that only where it must be.
"""

from collections.abc import Sequence
from dataclasses import replace

from vkaccel.formats.onnx.protos import Node
from vkaccel.formats.onnx.values import Value
from vkaccel.graph.dtypes import BF16, FP16, FP32
from vkaccel.plan.specs import DType

# These take their operands in the declared type.
_ROUNDING = {
    *("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"),
    *("BitCast", "DequantizeLinear", "QLinearMatMul", "QuantizeLinear"),
    *("EyeLike", "If", "Loop", "Scan"),
}
# These only move elements, so they need not widen them, and may as well round before as after.
_MOVING = {
    *("Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"),
    *("DepthToSpace", "ReverseSequence", "SpaceToDepth", "Transpose", "Trilu"),
    *("Gather", "GatherElements", "GatherND", "TensorScatter"),
}
_SHAPE_ONLY = {"Shape", "Size"}


def declared_type(x: Value) -> DType:
    return x.dtype if x.declared is None else x.declared


def rounded(x: Value) -> Value:
    return x if x.declared is None else x.cast(x.declared)


def widened(x: Value) -> Value:
    return x.cast(FP32) if x.dtype in (FP16, BF16) else x


def always_rounded(nodes: Sequence[Node], outputs: Sequence[str]) -> set[str]:
    """The tensors that nothing reads unrounded. Rounding them at once halves their traffic, and changes no result."""
    read, unrounded = set(outputs), set[str]()
    for node in reversed(nodes):
        read.update(node.reads)
        moves_to_rounding = node.kind in _MOVING and unrounded.isdisjoint(node.outputs)
        rounds = moves_to_rounding or node.kind in _ROUNDING or node.kind in _SHAPE_ONLY
        if node.domain or node.bodies or not rounds:
            unrounded.update(node.reads)
    return read - unrounded


def operands_for(node: Node, inputs: Sequence[Value | None], rounds_results: bool) -> list[Value | None]:
    """The inputs of a node in the types that its translator should work in."""
    if node.kind in _ROUNDING or (node.kind in _MOVING and rounds_results):
        return [x and rounded(x) for x in inputs]
    if node.kind in ("Cast", "CastLike"):  # a cast rounds once, to the type that it names
        return [x and (rounded(x) if place else _plain(x)) for place, x in enumerate(inputs)]
    any_wide = any(x and x.declared is not None for x in inputs)
    if node.kind in _SHAPE_ONLY or (node.kind in _MOVING and not any_wide):
        return list(inputs)
    return [x and widened(_plain(x)) for x in inputs]


def labelled(node: Node, inputs: Sequence[Value | None], results: Sequence[Value | None]) -> list[Value | None]:
    """Marks the results in FP32 that the operator's schema gives the type of an input of FP16 or BF16."""
    assert node.schema is not None
    narrow = {place: declared_type(x) for place, x in enumerate(inputs) if x and declared_type(x) in (FP16, BF16)}
    if not narrow or node.bodies:
        return list(results)
    taken, given = node.schema.inputs, node.schema.outputs
    types = {taken[min(place, len(taken) - 1)].type_str: dtype for place, dtype in narrow.items()}
    if node.kind == "LinearAttention" and not any(inputs[3:4]):  # with no past state, the state has the query's type
        types["S"] = types["T"]
    if node.kind == "DequantizeLinear" and 1 in narrow and not node.attributes.get("output_dtype"):
        types["T3"] = narrow[1]
    return [
        replace(x, declared=types.get(given[min(place, len(given) - 1)].type_str)) if x and x.dtype == FP32 else x
        for place, x in enumerate(results)
    ]


def _plain(x: Value) -> Value:
    return x if x.declared is None else replace(x, declared=None)
