"""From a model to a Plan, with no Vulkan: import, passes and lowering, in that order."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from vkaccel import passes
from vkaccel.graph.ir import Graph
from vkaccel.graph.pruning import drop_dead_operators
from vkaccel.lowering import lower
from vkaccel.lowering.admission import admit
from vkaccel.lowering.planner import SharedWeights, check_allocation
from vkaccel.passes.folding import Evaluator, fold_constants
from vkaccel.plan.evaluation import Contents
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Plan
from vkaccel.plan.specs import Shape, TensorSpec
from vkaccel.plan.symbolic import NeedsExactSizes, Trace

if TYPE_CHECKING:
    from vkaccel.formats.onnx.model import OnnxModel

# A model with fixed sizes is a Graph. One whose sizes vary is imported anew for each plan.
Checked: TypeAlias = "Graph | OnnxModel"


class Options(NamedTuple):
    strict: bool = False
    optimize: bool = True
    evaluate: Evaluator | None = None  # it runs a graph that has no inputs; without it, nothing is folded
    weights: SharedWeights | None = None  # of a model that has several plans


def checked(model: "Graph | OnnxModel", constants: Mapping[str, Any] | None = None) -> Checked:
    """Applies `constants`, and refuses a model that is invalid or that no device and no inputs could run."""
    if isinstance(model, Graph):
        admit(graph := passes.prepare(model, constants))
        return graph
    model = model.frozen(constants or {})
    if (fixed := model.static_graph()) is not None:
        return fixed
    model.check()
    return model


def check_weights(model: "OnnxModel", limits: DeviceLimits) -> None:
    """Refuses, before it is read, a weight that no plan could hold."""
    for name, values in model.weights().items():
        check_allocation(TensorSpec(name, values.shape, values.dtype), limits)


def planner_for(model: Checked, options: Options) -> Callable[..., Plan]:
    """Does once what all of a model's plans share. The result takes the limits, the shapes and the contents."""
    if isinstance(model, Graph):
        model = passes.optimize(model, options.evaluate, options.strict) if options.optimize else model
        return partial(compile_model, model, options._replace(optimize=False))
    if options.optimize and options.evaluate is not None:
        model = model.with_fixed_part(partial(_folded, evaluate=options.evaluate))
    return partial(compile_model, model, options._replace(evaluate=None, weights=SharedWeights()))


def _folded(graph: Graph, evaluate: Evaluator) -> Graph:
    return drop_dead_operators(fold_constants(drop_dead_operators(graph), evaluate))


def compile_model(
    model: Checked,
    options: Options,
    limits: DeviceLimits,
    shapes: Sequence[Shape] = (),
    contents: Contents | None = None,
) -> Plan:
    """The plan for one run's input `shapes`, and for every other run that its guards admit.

    `contents` has the values that sizes depend on. Where one is missing, the plan ends by reading it.
    """

    def compiled(trace: Trace) -> Plan:
        graph = model if isinstance(model, Graph) else model.graph(trace, shapes, {} if contents is None else contents)
        if options.optimize:
            graph = passes.optimize(graph, options.evaluate, options.strict)
        return lower(graph, limits, options.strict, options.weights, trace)

    try:
        return compiled(Trace())
    except NeedsExactSizes:
        return compiled(Trace(exact=True))
