"""Steps whose sizes, branches and trip counts come from the sum of a mask, which only the device can work out."""

import numpy as np
from onnx import helper

from tests.onnx.random_graphs.draft import ONES, Value, declared, folded, step

TURN, GOING = Value("turn", (), np.int64, True), Value("going", (), np.bool_, True)


def mask_sum(draft, length):
    """Gives the sum of a new mask as a scalar, and as a size."""

    def fill(random, shape, sizes):
        return random.permutation(np.arange(shape[0]) < sizes[ONES])

    mask = draft.input([length], np.int64, "counted", fill)
    return draft.op("ReduceSum", mask, keepdims=0), folded(f"min({ONES}, {length})")


def subgraph(nodes, inputs, outputs):
    """Each node is a kind, a list of inputs and an output."""
    nodes = [helper.make_node(kind, operands, [result]) for kind, operands, result in nodes]
    return helper.make_graph(nodes, "body", list(map(declared, inputs)), list(map(declared, outputs)))


def recurrence(draft, state, addend):
    """A body's nodes, the next state and a value to stack. Each turn halves the errors of the turns before."""
    following, stacked = state.computed("following"), state.computed("stacked")
    nodes = [
        ("Mul", [state.name, draft.name(0.5)], "halved"),
        ("Add", ["halved", addend.name], following.name),
        (draft.choice("Tanh", "Neg"), [following.name], stacked.name),
    ]
    return nodes, following, stacked


@step(weight=3)
def slice_by_count(draft, x):
    axis = draft.axis(x)
    count, size = mask_sum(draft, x.shape[axis])
    return [x.moved(draft.op("Slice", x, [0], draft.op("Unsqueeze", count, [0]), [axis]), x.resized(axis, size))]


@step(weight=2)
def range_by_count(draft, x):
    count, size = mask_sum(draft, x.shape[draft.axis(x)])
    return [Value(draft.op("Range", 0, count, 1), (size,), np.int64, True)]


@step("fi", exact=True, weight=2)
def top_k_by_count(draft, x):
    axis = draft.axis(x)
    count, size = mask_sum(draft, x.shape[axis])
    values, indices = draft.op("TopK", x, draft.op("Unsqueeze", count, [0]), axis=axis, results=2)
    return [Value(indices, x.resized(axis, size), np.int64, True), x.moved(values, x.resized(axis, size))]


@step("f", weight=3)
def branch(draft, x):
    """The branches may differ in shape."""
    count, size = mask_sum(draft, draft.size())
    times = draft.choice(1, 2)
    repeats = draft.name([times, *[1] * (x.rank - 1)])
    tiled = x.moved("tiled", x.resized(0, f"{times} * {x.shape[0]}"))
    branches = {
        "then_branch": subgraph([("Tile", [x.name, repeats], "tiled")], [], [tiled]),
        "else_branch": subgraph([(draft.choice("Tanh", "Neg"), [x.name], "bent")], [], [x.computed("bent")]),
    }
    y = draft.op("If", draft.op("Greater", count, 3), captured=[x.name, repeats], **branches)
    return [x.computed(y, x.resized(0, f"{tiled.shape[0]} if {size} > 3 else {x.shape[0]}"))]


@step("f", (0, 1, 2, 3), weight=3)
def loop(draft, x):
    """It ends at its trip count, or by its condition."""
    count, turns = mask_sum(draft, draft.size())
    draft.require(f"{turns} <= 33")
    state, still = x.computed("state"), GOING.moved("still")
    nodes, following, stacked = recurrence(draft, state, x)
    one = draft.name(1)
    if draft.choice(False, True):
        limits = [count, True]
        nodes += [("Identity", [GOING.name], still.name)]
    else:
        limits = [None, draft.op("Greater", count, 0)]
        nodes += [("Add", [TURN.name, one], "done"), ("Less", ["done", count], still.name)]
    body = subgraph(nodes, [TURN, GOING, state], [still, following, stacked])
    last, every = draft.op("Loop", *limits, x, body=body, results=2, captured=[count, one, draft.name(0.5)])
    draft.limit([turns, *x.shape])
    if draft.choice(False, True):
        return [x.computed(last)]
    draft.require_elements(turns)  # A stack of no turns has no defined shape.
    return [x.computed(last), x.computed(every, [turns, *x.shape])]


@step("f", weight=2)
def scan(draft, x):
    draft.require_elements(*x.shape)
    draft.require(f"{x.shape[0]} <= 33")
    state, row = x.computed("state", x.shape[1:]), x.moved("row", x.shape[1:])
    nodes, following, stacked = recurrence(draft, state, row)
    attributes = {
        "body": subgraph(nodes, [state, row], [following, stacked]),
        "num_scan_inputs": 1,
        "scan_input_directions": [draft.choice(0, 1)],
    }
    first = draft.input(state.shape, role="state")
    last, every = draft.op("Scan", first, x, results=2, captured=[draft.name(0.5)], **attributes)
    return [state.computed(last), x.computed(every)]
