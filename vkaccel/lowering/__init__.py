"""Graph and DeviceLimits to Plan, with no Vulkan."""

from collections import Counter
from collections.abc import Callable

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import FP32
from vkaccel.graph.ir import Graph, Operator
from vkaccel.graph.rules import RULES
from vkaccel.lowering.arena import pack_arena
from vkaccel.lowering.identity import copy, lower_identity
from vkaccel.lowering.limits import DeviceLimits
from vkaccel.lowering.matmul import lower_matmul
from vkaccel.lowering.plan import Plan, Storage
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.schedule import schedule

LOWERINGS: dict[str, Callable[[Planner, Operator], None]] = {"IDENTITY": lower_identity, "MATMUL": lower_matmul}


def admit(graph: Graph) -> None:
    """Refuses a valid graph that this version cannot run on any device."""
    missing = Counter(operator.kind for operator in graph.operators if operator.kind not in LOWERINGS)
    if missing:
        found = ", ".join(f"{kind} ({count})" for kind, count in sorted(missing.items()))
        raise UnsupportedError(f"this version cannot run {found}; it runs CONST, {', '.join(LOWERINGS)}")
    for operator in graph.operators:
        rule = RULES[operator.kind]
        for role, name in zip(rule.operands, operator.inputs, strict=True):
            if graph.tensors[name].dtype != FP32:
                raise UnsupportedError(f"{operator}: this version runs float32 only, but has {graph.tensors[name]}")
            if role in rule.constant_operands and name not in graph.constants:
                raise UnsupportedError(
                    f"{operator}: {role} ({name!r}) is known only at run time; make it a CONST or pass constants="
                )


def lower(graph: Graph, limits: DeviceLimits, strict: bool = False) -> Plan:
    """`graph` must have been through `passes.prepare`."""
    admit(graph)
    planner = Planner(graph, limits, strict)
    for operator in graph.operators:
        try:
            LOWERINGS[operator.kind](planner, operator)
        except UnsupportedError as error:
            raise UnsupportedError(f"{operator}: {error}") from error
    inputs = tuple(planner.storage(spec.name) for spec in graph.inputs)
    outputs = [planner.storage(spec.name) for spec in graph.outputs]
    for index, source in enumerate(outputs):
        if source in inputs or source in planner.constants:  # no operator writes this output
            outputs[index] = planner.scratch(*source.spec)
            copy(planner, source, outputs[index])
    return assemble(planner, inputs, tuple(outputs))


def assemble(planner: Planner, inputs: tuple[Storage, ...], outputs: tuple[Storage, ...]) -> Plan:
    arena = pack_arena(planner.dispatches, {*inputs, *outputs, *planner.constants}, planner.limits)
    return Plan(inputs, outputs, planner.constants, arena, schedule(planner.dispatches, arena, planner.limits))
