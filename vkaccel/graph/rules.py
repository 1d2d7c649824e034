"""What each operator accepts and gives, after TOSA 1.0. The validator and the builder both work from this table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vkaccel.errors import InvalidGraphError
from vkaccel.graph import dtypes as t
from vkaccel.graph.dtypes import Array, DType, Shape
from vkaccel.graph.ir import Operator, TensorSpec


@dataclass(frozen=True)
class Call:
    """One use of an operator, as its rule sees it."""

    operator: Operator
    operands: Sequence[TensorSpec]
    constants: Mapping[str, Array]

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise InvalidGraphError(f"{self.operator}: {problem}")


@dataclass(frozen=True)
class Rule:
    operands: tuple[str, ...]
    types: tuple[tuple[DType, DType], ...]  # (operands, result); the builder's default comes first
    infer: Callable[[Call], Shape]  # checks the operator's ERROR_IF conditions, and gives the result's shape
    constant_operands: tuple[str, ...] = ()


def _matmul(call: Call) -> Shape:
    a, b, *zero_points = call.operands
    call.require(len(a.shape) == len(b.shape) == 3, f"operands must have rank 3, but are {a} and {b}")
    call.require(
        (a.shape[0], a.shape[2]) == b.shape[:2],
        f"operands must be [batch, M, K] and [batch, K, N], but are {a} and {b}",
    )
    for zero_point in zero_points:
        call.require(zero_point.shape == (1,), f"zero-point {zero_point} must have shape [1]")
        value = call.constants.get(zero_point.name)
        if value is not None and a.dtype != t.INT8:
            call.require(value[0] == 0, f"zero-point {zero_point.name!r} is {value[0]}, but must be 0 for {a.dtype}")
    return (*a.shape[:2], b.shape[2])


RULES = {
    "IDENTITY": Rule(("input1",), tuple((dtype, dtype) for dtype in t.ALL), lambda call: call.operands[0].shape),
    "MATMUL": Rule(
        ("A", "B", "A_zp", "B_zp"),
        (
            (t.FP32, t.FP32),
            (t.FP16, t.FP16),
            (t.FP16, t.FP32),
            (t.BF16, t.FP32),
            (t.FP8E4M3, t.FP16),
            (t.FP8E5M2, t.FP16),
            (t.INT8, t.INT32),
            (t.INT16, t.INT48),
        ),
        _matmul,
        constant_operands=("A_zp", "B_zp"),
    ),
}


def infer(call: Call) -> tuple[Shape, tuple[DType, ...]]:
    """The shape of a call's result, and the dtypes that it may have."""
    rule = RULES[call.operator.kind]
    call.require(
        len(call.operands) == len(rule.operands),
        f"takes {len(rule.operands)} operands ({', '.join(rule.operands)}), but has {len(call.operands)}",
    )
    first = call.operands[0]
    for operand in call.operands:
        call.require(operand.dtype == first.dtype, f"operands must have one dtype, but are {first} and {operand}")
    results = tuple(result for operand, result in rule.types if operand == first.dtype)
    accepted = tuple(dict.fromkeys(operand for operand, _ in rule.types))
    call.require(results, f"operand {first} must be one of {t.names(accepted)}")
    return rule.infer(call), results
