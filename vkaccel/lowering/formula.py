"""Elementwise expressions, and their translation to the micro-program of shaders/include/program.glsl."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from vkaccel.graph.dtypes import FLOATS, FP32, INT32, UINT32
from vkaccel.lowering.views import View
from vkaccel.plan.specs import DType
from vkaccel.spirv import codes


class Own:
    """What the kernel itself computes, such as the sums of a convolution."""


OWN = Own()


@dataclass(frozen=True, eq=False)
class Number:
    """It is a parameter and not part of the program, so that formulas of one form share a pipeline."""

    bits: int


@dataclass(frozen=True, eq=False)
class Step:
    opcode: str
    operands: tuple["Formula", ...]
    rounded_to: DType | None = None
    table: View | None = None
    combined_by: str | None = None  # for a TOTAL along the row


Formula: TypeAlias = Own | Number | View | Step


def step(opcode: str, *operands: Formula) -> Step:
    return Step(opcode, operands)


def number(value: float, dtype: DType = INT32) -> Number:
    return Number(int(np.array(value, FP32).view(np.uint32)) if dtype in FLOATS else int(value))


def rounded(formula: Formula, dtype: DType) -> Formula:
    """As it would be after a trip through memory."""
    return Step("ROUND", (formula,), rounded_to=dtype) if dtype.itemsize < 4 or dtype == UINT32 else formula


def type_code(dtype: DType) -> int:
    return codes()[f"TYPE_{dtype.name.upper()}"]


def nodes(formula: Formula) -> list[Formula]:
    """Each once, after its operands."""
    found: dict[Formula, None] = {}

    def visit(node: Formula) -> None:
        if node not in found:
            for operand in node.operands if isinstance(node, Step) else ():
                visit(operand)
            found[node] = None

    visit(formula)
    return list(found)


def views_in(formula: Formula) -> Iterator[View]:
    return (node for node in nodes(formula) if isinstance(node, View))


def with_views(formula: Formula, change: Callable[[View], Formula], own: Formula = OWN) -> Formula:
    new: dict[Formula, Formula] = {OWN: own}
    for node in nodes(formula):
        if isinstance(node, Step):
            new[node] = replace(node, operands=tuple(new[operand] for operand in node.operands))
        elif node is not OWN:
            new[node] = change(node) if isinstance(node, View) else node
    return new[formula]


class MicroProgram(NamedTuple):
    operands: tuple[View, ...]  # each of the target's shape
    tables: tuple[View, ...]
    totals: tuple[tuple[int, str], ...]  # the register and the opcode of each
    immediates: tuple[int, ...]
    steps: tuple[int, ...]
    result: int

    def fits(self, spare: int) -> bool:
        """With as many sources, immediates and steps left over."""
        used = {
            "SOURCES": len(self.operands) + len(self.tables),
            "IMMEDIATES": len(self.immediates),
            "STEPS": len(self.steps),
        }
        return len(self.tables) <= 1 and all(count + spare <= codes()[f"MAX_{name}"] for name, count in used.items())

    def with_views(self, change: Callable[[View], View]) -> "MicroProgram":
        return self._replace(operands=tuple(map(change, self.operands)))


def compiled(formula: Formula, stored_as: DType) -> MicroProgram:
    if isinstance(formula, Step) and formula.opcode == "ROUND" and formula.rounded_to == stored_as:
        (formula,) = formula.operands  # the store rounds
    first_immediate = 1 + codes()["MAX_SOURCES"]
    first_result = first_immediate + codes()["MAX_IMMEDIATES"]
    registers: dict[Formula, int] = {OWN: 0}
    operands: list[View] = []
    immediates: list[int] = []
    steps: list[int] = []
    tables: dict[View, None] = {}
    totals: list[tuple[int, str]] = []
    for node in nodes(formula):
        if isinstance(node, View):
            registers[node] = 1 + len(operands)
            operands.append(node)
        elif isinstance(node, Number):
            registers[node] = first_immediate + len(immediates)
            immediates.append(node.bits)
        elif isinstance(node, Step):
            fields = [codes()[f"OP_{node.opcode}"], *(registers[operand] for operand in node.operands)]
            fields += [] if node.rounded_to is None else [type_code(node.rounded_to)]
            if node.combined_by is not None:
                fields.append(len(totals))
                totals.append((fields[1], node.combined_by))
            if node.table is not None:
                tables[node.table] = None
            registers[node] = first_result + len(steps)
            steps.append(int.from_bytes(fields, "little"))
    return MicroProgram(
        tuple(operands), tuple(tables), tuple(totals), tuple(immediates), tuple(steps), registers[formula]
    )
