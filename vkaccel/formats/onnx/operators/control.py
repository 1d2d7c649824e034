"""Control flow. A branch that the host can choose is written in place, and loops are unrolled."""

from collections.abc import Sequence
from itertools import count

from vkaccel.errors import InvalidGraphError, UnsupportedError
from vkaccel.formats.onnx.operators.registry import Call, translates
from vkaccel.formats.onnx.protos import Body
from vkaccel.formats.onnx.values import Value, current_draft, integer, stack
from vkaccel.graph.dtypes import BOOL, INT64


@translates("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body, call: Call) -> list[Value]:
    def on_host() -> list[Value]:
        return call.inline(then_branch if integer(condition) else else_branch, [])

    # A switch among the inputs, such as use_cache_branch, is read on the host: its branches may differ in shape.
    if condition.origins is not None and all(spec.size == 1 and spec.dtype.kind in "biu" for spec in condition.origins):
        return on_host()
    draft, graphs = current_draft.get(), {}
    try:
        for name, body in (("then_graph", then_branch), ("else_graph", else_branch)):
            with draft.subgraph() as finish:
                graphs[name] = finish([value.spec() for value in call.inline(body, [])])
    except InvalidGraphError:  # perhaps in the branch that these inputs do not take
        if condition.origins is None:
            raise
        return on_host()
    taken, other = ([spec[1:] for spec in graph.outputs] for graph in graphs.values())
    if taken != other or not all(spec.size for spec in graphs["then_graph"].outputs):
        return on_host()
    return list(map(Value.held_in, draft.apply_all("COND_IF", condition.spec(), **graphs)))  # type: ignore[arg-type]


@translates("Loop")
def loop(limit: Value | None, keeps_on: Value | None = None, *state: Value, body: Body, call: Call) -> list[Value]:
    turns, condition = [], keeps_on or Value.of(True, BOOL)
    for turn in count() if limit is None else range(integer(limit)):
        if keeps_on is not None and not integer(condition):
            break
        condition, *results = call.inline(body, [Value.of(turn, INT64), condition, *state])
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    return [*state, *(stack(parts, 0) for parts in _by_output(turns, len(body.outputs) - 1 - len(state)))]


@translates("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    call: Call,
) -> list[Value]:
    if call.node.version < 9:
        raise UnsupportedError("its form before opset 9 cannot run")
    state, sequences, turns = list(inputs[:-num_scan_inputs]), [], []
    zeros = [0] * num_scan_inputs
    for x, axis, backward in zip(
        inputs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=True
    ):
        sequences.append(x.moveaxis(axis, 0).part(0, range(x.shape[axis])[:: -1 if backward else 1]))
    for turn in range(sequences[0].shape[0]):
        results = call.inline(body, [*state, *(x.at(0, turn) for x in sequences)])
        state = results[: len(state)]
        turns.append(results[len(state) :])
    zeros = [0] * (len(body.outputs) - len(state))
    outputs = zip(
        _by_output(turns, len(zeros)), scan_output_axes or zeros, scan_output_directions or zeros, strict=True
    )
    return [*state, *(stack(parts[:: -1 if backward else 1], axis) for parts, axis, backward in outputs)]


def _by_output(turns: list[list[Value]], outputs: int) -> list[tuple[Value, ...]]:
    if outputs and not turns:
        raise UnsupportedError("it takes no turn, so the shapes of its outputs are unknown")
    return list(zip(*turns, strict=True))
