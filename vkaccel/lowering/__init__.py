"""Graph and DeviceLimits to Plan, with no Vulkan."""

from collections.abc import Mapping, Sequence

from vkaccel.errors import UnsupportedError
from vkaccel.graph.ir import Graph, Operator
from vkaccel.graph.rules import RULES
from vkaccel.lowering.operators import CONTROL_FLOW, LOWERINGS
from vkaccel.lowering.operators.copying import copied
from vkaccel.lowering.operators.fused import lower_fused
from vkaccel.lowering.planner import Node, Planner, SharedWeights
from vkaccel.lowering.views import View
from vkaccel.passes.fusion import taken_apart
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Plan, Stage, Storage
from vkaccel.plan.specs import TensorSpec
from vkaccel.plan.symbolic import Trace


def lower(
    graph: Graph,
    limits: DeviceLimits,
    strict: bool = False,
    weights: SharedWeights | None = None,
    trace: Trace | None = None,
) -> Plan:
    """`graph` has been prepared and admitted, or imported from ONNX. `trace` is that of its Symbolic sizes."""
    operators = [operator for operator in graph.all_operators() if operator.kind in RULES]
    most_faults = sum(RULES[operator.kind].faults for operator in operators)
    reads = (graph.tensors[operator.inputs[0]].nbytes for operator in operators if operator.kind == "READ")
    planner = Planner(limits, strict, weights, most_faults, max(reads, default=0))
    planner.variables = {
        name: (planner.scratch(name, array.shape, array.dtype), array) for name, array in graph.variables.items()
    }
    views = [planner.scratch(*spec) for spec in graph.inputs]
    inputs = {spec: view.storage for spec, view in zip(graph.inputs, views, strict=True)}
    outputs: dict[TensorSpec, Storage] = {}
    taken = set(inputs.values())
    for spec, view in zip(graph.outputs, _inline(planner, graph, views, {}), strict=True):
        # An output needs memory of its own, which some dispatch fills.
        is_given = view.storage in taken or view.storage in planner.constants or view.storage in planner.tables
        if not view.size:
            view = planner.scratch(*spec)
        elif is_given or not view.fills_storage:
            view = copied(planner, view)
        taken.add(outputs.setdefault(spec, view.storage))
    return assemble(planner, inputs, outputs, trace)


def _inline(planner: Planner, graph: Graph, inputs: Sequence[View], outer: Mapping[str, View]) -> list[View]:
    views = {name: outer[name] for name in graph.captures}
    views |= {spec.name: view for spec, view in zip(graph.inputs, inputs, strict=True)}
    planner.needed.update([spec.name for spec in graph.outputs], *(operator.reads for operator in graph.operators))
    views |= {
        name: planner.constant(name, values) for name, values in graph.constants.items() if name in planner.needed
    }
    for operator in graph.operators:
        _lower_operator(planner, graph, operator, views)
    return [views[spec.name] for spec in graph.outputs]


def _lower_operator(planner: Planner, graph: Graph, operator: Operator, views: dict[str, View]) -> None:
    operands, results = [views[name] for name in operator.inputs], [graph.tensors[name] for name in operator.outputs]
    node, around = Node(planner, operator, operands, results), planner.operator
    made: View | list[View] | None
    planner.operator = operator
    try:
        if operator.kind in CONTROL_FLOW:
            made = CONTROL_FLOW[operator.kind](node, lambda inner, given: _inline(planner, inner, given, views))
        elif operator.kind == "FUSED":
            made = lower_fused(node, graph.tensors, lambda lead: LOWERINGS[lead.operator.kind](lead))
        else:
            made = LOWERINGS[operator.kind](node)
    except UnsupportedError as error:
        raise UnsupportedError(f"{operator}: {error}") from error
    planner.operator = around
    if made is None:
        for member in taken_apart(graph, operator):
            _lower_operator(planner, graph, member, views)
    else:
        views.update(zip(operator.outputs, [made] if isinstance(made, View) else made, strict=True))


def assemble(
    planner: Planner,
    inputs: Mapping[TensorSpec, Storage],
    outputs: Mapping[TensorSpec, Storage],
    trace: Trace | None = None,
) -> Plan:
    stages = tuple(Stage(tuple(stage.dispatches), stage.then, stage.otherwise, stage.read) for stage in planner.stages)
    used = {window.storage for stage in stages for each in stage.dispatches for window in each.windows.values()}
    # A copy lets go of the model's file. Zeros that are only a broadcast hold none of it, and would grow.
    variables = {
        view.storage: initial.copy() if initial.flags.c_contiguous else initial
        for view, initial in planner.variables.values()
    }
    return Plan(
        limits=planner.limits,
        trace=trace or Trace(),
        inputs=inputs,
        outputs=outputs,
        constants={storage: pieces for storage, pieces in planner.constants.items() if storage in used},
        variables=variables,
        tables={storage: elements for storage, elements in planner.tables.items() if storage in used},
        status=planner.status.storage if planner.status.storage in used else None,
        faults=tuple(planner.faults),
        stages=stages,
        choices=planner.choices,
    )
