"""Graph and DeviceLimits to Plan, with no Vulkan."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import Array
from vkaccel.graph.ir import Graph, Operator, TensorSpec
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import not_constant
from vkaccel.lowering import control, layout
from vkaccel.lowering.arena import pack_arena
from vkaccel.lowering.attention.backward import lower_attention_backward
from vkaccel.lowering.attention.forward import lower_attention
from vkaccel.lowering.attention.merge import lower_merge
from vkaccel.lowering.attention.paged import lower_paged_attention
from vkaccel.lowering.convolution import lower_convolution, lower_transpose_convolution
from vkaccel.lowering.copying import copied
from vkaccel.lowering.elementwise import FORMULAS, lower_elementwise
from vkaccel.lowering.faults import lower_integer_division
from vkaccel.lowering.fft import lower_fft
from vkaccel.lowering.fused import lower_fused
from vkaccel.lowering.limits import DeviceLimits
from vkaccel.lowering.matmul import lower_matmul
from vkaccel.lowering.plan import Plan, Stage, Storage
from vkaccel.lowering.planner import Family, Node, Planner
from vkaccel.lowering.reduction import lower_argmax, lower_reduction
from vkaccel.lowering.resize import lower_resize
from vkaccel.lowering.schedule import schedule
from vkaccel.lowering.sort import lower_top_k
from vkaccel.lowering.views import View
from vkaccel.lowering.window import lower_avg_pool, lower_depthwise, lower_max_pool
from vkaccel.passes.fusion import taken_apart

LOWERINGS: dict[str, Callable[[Node], View | list[View]]] = {
    **dict.fromkeys(FORMULAS, lower_elementwise),
    **dict.fromkeys((kind for kind in RULES if kind.startswith("REDUCE_")), lower_reduction),
    "ARGMAX": lower_argmax,
    "ATTENTION": lower_attention,
    "ATTENTION_BACKWARD": lower_attention_backward,
    "AVG_POOL2D": lower_avg_pool,
    "BITCAST": layout.bitcast,
    "CONCAT": layout.concat,
    "CONV2D": lower_convolution,
    "CONV3D": lower_convolution,
    "DEPTHWISE_CONV2D": lower_depthwise,
    "FFT2D": lower_fft,
    "GATHER": layout.gather,
    "IDENTITY": layout.identity,
    "INTDIV": lower_integer_division,
    "MATMUL": lower_matmul,
    "MAX_POOL2D": lower_max_pool,
    "MERGE_ATTENTION": lower_merge,
    "PAD": layout.pad,
    "PAGED_ATTENTION": lower_paged_attention,
    "PUT": layout.scatter,
    "RESHAPE": layout.reshape,
    "RESIZE": lower_resize,
    "REVERSE": layout.reverse,
    "RFFT2D": lower_fft,
    "SCATTER": layout.scatter,
    "SLICE": layout.slice_,
    "STRIDED_SLICE": layout.strided_slice,
    "TAKE": layout.gather,
    "TILE": layout.tile,
    "TOPK": lower_top_k,
    "TRANSPOSE": layout.transpose,
    "TRANSPOSE_CONV2D": lower_transpose_convolution,
    "VARIABLE_READ": control.variable_read,
    "VARIABLE_WRITE": control.variable_write,
}
CONTROL_FLOW = {"COND_IF": control.cond_if, "WHILE_LOOP": control.while_loop}


def admit(graph: Graph) -> None:
    """Refuses a valid graph that this version cannot run on any device."""
    missing = Counter(_title(operator) for operator in graph.all_operators() if operator.kind not in RULES)
    if missing:
        found = ", ".join(
            f"{title} ({count} times)" if count > 1 else title for title, count in sorted(missing.items())
        )
        raise UnsupportedError(
            f"this version cannot run {found}; export the model with the operators of TOSA 1.0 alone"
        )
    _require_constants(graph, {})


def _title(operator: Operator) -> str:
    if operator.kind != "CUSTOM":
        return operator.kind
    return f"CUSTOM {operator.attributes['operator_name']!r} of domain {operator.attributes['domain_name']!r}"


def _require_constants(graph: Graph, outer: Mapping[str, Array]) -> None:
    constants = graph.constants_within(outer)
    for operator in graph.operators:
        for role, name in zip(RULES[operator.kind].roles, operator.inputs, strict=False):
            if role.constant and name not in constants:
                raise not_constant(operator, role.name, name)
        for inner in operator.subgraphs.values():
            _require_constants(inner, constants)


def lower(graph: Graph, limits: DeviceLimits, strict: bool = False, family: Family | None = None) -> Plan:
    """`graph` must have been through `passes.prepare` and `admit`, or have come from the ONNX importer."""
    most_faults = sum(RULES[operator.kind].faults for operator in graph.all_operators() if operator.kind in RULES)
    planner = Planner(limits, strict, most_faults, family)
    planner.variables = {
        name: (planner.scratch(name, array.shape, array.dtype), array) for name, array in graph.variables.items()
    }
    inputs = [planner.scratch(*spec) for spec in graph.inputs]
    outputs: dict[TensorSpec, Storage] = {}
    taken = {view.storage for view in inputs}
    for spec, view in zip(graph.outputs, _inline(planner, graph, inputs, {}), strict=True):
        # An output needs memory of its own, which some dispatch fills.
        if not view.size:
            view = planner.scratch(*spec)
        elif not view.fills_storage or view.storage in taken or planner.is_constant(view):
            view = copied(planner, view)
        taken.add(outputs.setdefault(spec, view.storage))
    return assemble(planner, {spec: view.storage for spec, view in zip(graph.inputs, inputs, strict=True)}, outputs)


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
    node, around = Node(planner, operator, operands, results), planner.source
    made: View | list[View] | None
    planner.source = operator
    try:
        if operator.kind in CONTROL_FLOW:
            made = CONTROL_FLOW[operator.kind](node, lambda inner, given: _inline(planner, inner, given, views))
        elif operator.kind == "FUSED":
            made = lower_fused(node, graph.tensors, lambda lead: LOWERINGS[lead.operator.kind](lead))
        else:
            made = LOWERINGS[operator.kind](node)
    except UnsupportedError as error:
        raise UnsupportedError(f"{operator}: {error}") from error
    planner.source = around
    if made is None:
        for member in taken_apart(graph, operator):
            _lower_operator(planner, graph, member, views)
    else:
        views.update(zip(operator.outputs, [made] if isinstance(made, View) else made, strict=True))


def assemble(planner: Planner, inputs: Mapping[TensorSpec, Storage], outputs: Mapping[TensorSpec, Storage]) -> Plan:
    dispatches = [dispatch for stage in planner.stages for dispatch in stage.dispatches]
    used = {window.storage for dispatch in dispatches for window in dispatch.windows.values()}
    constants = {storage: values for storage, values in planner.constants.items() if storage in used}
    # A copy lets go of the model's file. Zeros that are only a broadcast hold none of it, and would grow.
    variables = {
        view.storage: initial.copy() if initial.flags.c_contiguous else initial
        for view, initial in planner.variables.values()
    }
    status = planner.status.storage

    starts = [0, *accumulate(len(stage.dispatches) for stage in planner.stages)]
    loops = [
        range(starts[stage.then], starts[stage.number + 1]) for stage in planner.stages if stage.then <= stage.number
    ]
    arena = pack_arena(
        dispatches, loops, {*inputs.values(), *outputs.values(), *constants, *variables, status}, planner.limits
    )
    stages = tuple(
        Stage(schedule(stage.dispatches, arena, planner.limits), stage.then, stage.otherwise)
        for stage in planner.stages
    )
    faults = tuple(planner.faults)
    return Plan(
        inputs,
        outputs,
        constants,
        variables,
        status if status in used else None,
        faults,
        arena,
        stages,
        planner.choices,
    )
