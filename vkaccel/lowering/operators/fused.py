"""FUSED operators (see passes/fusion.py): a map, an accumulating kernel with its epilogue, or rows.comp."""

import math
from collections.abc import Callable, Mapping, Sequence

from vkaccel.errors import UnsupportedError
from vkaccel.graph.ir import Operator
from vkaccel.lowering.formula import OWN, Formula, Step, compiled, rounded, with_views
from vkaccel.lowering.launch import Launch
from vkaccel.lowering.operators.division import with_cheaper_division
from vkaccel.lowering.operators.elementwise import FORMULAS, evaluate, operand
from vkaccel.lowering.operators.reduction import NEUTRALS, opcode_of
from vkaccel.lowering.planner import Epilogue, Node, Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box, View
from vkaccel.passes.fusion import REDUCTIONS, RESHAPES
from vkaccel.plan.plan import Dispatch
from vkaccel.plan.sizes import ceil_div, hint, is_static, power_of_two_within, span, usually_at_most
from vkaccel.plan.specs import Shape, TensorSpec
from vkaccel.spirv import codes


class _Misfit(Exception):
    """No one dispatch suits the group."""


def lower_fused(
    node: Node, tensors: Mapping[str, TensorSpec], lower: Callable[[Node], View | list[View]]
) -> View | None:
    """None if the group must be taken apart."""
    planner, members = node.planner, node.attribute("members")
    views = dict(zip(node.operator.inputs, node.inputs, strict=True))
    lead: Operator | None = node.attribute("lead")
    shape = tensors[lead.outputs[0]].shape if lead else node.result.shape
    try:
        formula = _formula(planner, members, tensors, views, lead, shape)
        # An accumulating kernel needs room for its own sources, and for a bias or a mean.
        spare = 0 if lead is None else 5 if lead.kind == "AVG_POOL2D" else 3
        if not compiled(formula, node.result.dtype).fits(spare):
            return None
        if lead:
            operands, results = [views[name] for name in lead.inputs], [tensors[lead.outputs[0]]]
            target = lower(Node(planner, lead, operands, results, Epilogue(formula, node.result)))
            assert isinstance(target, View)
            return target.reshaped(node.result.shape)
        target = node.target()
        (_by_rows if any(member.kind in REDUCTIONS for member in members) else evaluate)(planner, formula, target)
        return target
    except _Misfit:
        return None


def _formula(
    planner: Planner,
    members: Sequence[Operator],
    tensors: Mapping[str, TensorSpec],
    views: Mapping[str, View],
    lead: Operator | None,
    shape: Shape,
) -> Formula:
    """With every tensor in it seen as `shape`."""
    size, formulas = math.prod(shape), dict[str, Formula]()

    def placed(view: View) -> View:
        # Sizes that guards make equal need not be `same`, so this asks of the present ones.
        if hint(view.size) == hint(size) and view.size == size:
            found = view.reshaped(shape)
        else:  # one value a row
            found = view.reshaped(shape[:-1])
            found = found and found.with_axis(len(shape) - 1, shape[-1])
        if found is None:
            raise _Misfit
        return found

    def value(name: str, own_shape: Shape) -> Formula:
        return formulas[name] if name in formulas else with_views(operand(planner, views[name], own_shape), placed)

    for member in members:
        result, first = tensors[member.outputs[0]], tensors[member.inputs[0]]
        # Rules look at the dtype of an operand that is inside the group, but not at its memory.
        node = Node(
            planner, member, [views.get(name) or planner.scratch(*tensors[name]) for name in member.inputs], [result]
        )
        if member is lead:
            formulas[result.name] = OWN
        elif member.kind in RESHAPES:
            formulas[result.name] = value(first.name, first.shape)
        elif member.kind in REDUCTIONS:
            total = Step("TOTAL", (value(first.name, first.shape),), combined_by=opcode_of(node))
            formulas[result.name] = rounded(total, result.dtype)
        else:
            names = member.inputs[:1] if member.kind == "TABLE" else member.inputs
            formulas[result.name] = FORMULAS[member.kind](node, [value(name, result.shape) for name in names])
            if shape and not planner.limits.exact_division:
                formulas[result.name] = with_cheaper_division(formulas[result.name], shape[-1])
    return formulas[members[-1].outputs[0]]


def _by_rows(planner: Planner, formula: Formula, target: View) -> None:
    program, limits, length = compiled(formula, target.dtype), planner.limits, target.shape[-1]
    typical = length if is_static(length) else 128 if usually_at_most(length, 1024) else 2048
    row_threads = 1 if planner.on_cpu else min(128, power_of_two_within(typical // 16))
    rows_at_once = limits.lanes if planner.on_cpu else 128 // row_threads
    shuffles = row_threads > 1 and planner.offers("rows_subgroups")
    # A few long rows keep the device busier as separate reductions.
    longest = max(2048, (1024 if planner.on_cpu else 256) * hint(math.prod(target.shape[:-1])))
    if not usually_at_most(length // row_threads, longest):
        raise _Misfit
    if len(program.totals) > codes()["MAX_TOTALS"] or any(opcode.startswith("WIDE") for _, opcode in program.totals):
        raise _Misfit

    def build(box: Box) -> Dispatch:
        part = (*box, span(length))
        launch = Launch(planner, target.part(part), (), program.with_views(lambda view: view.part(part)))
        constants = {"WIDTH": rows_at_once * row_threads, "ROW_THREADS": row_threads, "TOTALS": len(program.totals)}
        constants |= {
            f"TOTAL_{n}": register | codes()[f"OP_{opcode}"] << 8 for n, (register, opcode) in enumerate(program.totals)
        }
        constants |= {"SUBGROUP": limits.full_subgroup} if shuffles else {}
        parameters = {"rows": launch.rows, "neutrals": [NEUTRALS[opcode] for _, opcode in program.totals]}
        phases, workgroups = len(program.totals) + 1, (ceil_div(launch.rows, rows_at_once), 1, 1)
        return launch.dispatch(
            "rows_subgroups" if shuffles else "rows",
            constants,
            parameters,
            workgroups,
            phases * ceil_div(launch.runs, row_threads),
            phases * launch.traffic,
        )

    try:
        planner.emit(list(map(Axis, target.shape[:-1])), build)
    except UnsupportedError as error:  # a single row is over a budget
        raise _Misfit from error
