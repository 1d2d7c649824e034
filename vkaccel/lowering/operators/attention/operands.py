"""How the attention operators see their operands: [batch, key heads, tokens, members of a group, ...]."""

from vkaccel.lowering.operators.copying import with_contiguous_rows
from vkaccel.lowering.planner import Node, Planner
from vkaccel.lowering.views import View
from vkaccel.plan.sizes import Span, same
from vkaccel.plan.specs import Shape


def grouped(view: View, key_heads: int) -> View:
    """The view is [batch, heads, tokens, ...]."""
    members = view.shape[1] // key_heads
    return view.along(1, Span(0, key_heads, members)).with_axis(3, members, view.strides[1])


def by_score(planner: Planner, view: View, neutral: float, scores: Shape, key_heads: int) -> View | None:
    """A bias or a mask, which is repeated by strides of zero. None if it is the constant that changes nothing."""
    if planner.is_constant(view) and view.size == 1 and planner.values(view).item() == neutral:
        return None
    return grouped((view if same(view.size, 1) else with_contiguous_rows(planner, view)).broadcast(scores), key_heads)


def scale_of(node: Node, dim: int) -> float:
    scale: float | None = node.attribute("scale")
    return dim**-0.5 if scale is None else scale


def diagonal_of(node: Node, tokens: int, keys: int) -> int | None:
    """A token sees the keys up to its own number plus this."""
    return {"top_left": 0, "bottom_right": keys - tokens}.get(node.attribute("causal"))
