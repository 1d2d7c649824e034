"""Control flow. It runs as COND_IF and WHILE_LOOP wherever a tensor's shape is the same on every path.

Where it is not, the host reads the condition or the number of turns, and the plan writes that path out.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple, TypeAlias

from vkaccel.errors import InvalidGraphError, UnsupportedError
from vkaccel.formats.onnx.arrays import stack
from vkaccel.formats.onnx.context import ReadInSubgraph, current_import
from vkaccel.formats.onnx.operators.indexing import take
from vkaccel.formats.onnx.operators.registry import Call, translates
from vkaccel.formats.onnx.protos import Body
from vkaccel.formats.onnx.settings import integer, size_in
from vkaccel.formats.onnx.values import Value, emit, full
from vkaccel.graph.dtypes import BOOL, INT64
from vkaccel.plan.sizes import clipped, same_shape
from vkaccel.plan.specs import TensorSpec

# A loop with at most this many nodes in all its turns is unrolled, which spares a wait for the host on each turn.
_MOST_UNROLLED_NODES = 512

# From the turn's number, the condition and the state, to the next condition, the next state, and the scan outputs.
Turn: TypeAlias = Callable[[Value, Value, Sequence[Value]], Sequence[Value]]


class _ShapesDiffer(Exception):
    """One subgraph cannot serve every path."""


@translates("If")
def if_(condition: Value, *, then_branch: Body, else_branch: Body, call: Call) -> list[Value]:
    if condition.size != 1:
        raise ValueError(f"the condition has shape {list(condition.shape)}, but must have one element")
    if not condition.is_switch:
        # An invalid branch may be one that these inputs never take.
        with suppress(_ShapesDiffer, ReadInSubgraph, InvalidGraphError):
            return _on_device(condition, (then_branch, else_branch), call)
    return call.inline(then_branch if integer(condition) else else_branch, [])


def _on_device(condition: Value, branches: Sequence[Body], call: Call) -> list[Value]:
    draft, graphs = current_import.get(), []
    for body in branches:
        with draft.subgraph() as finish:
            graphs.append(finish([], [value.spec() for value in call.inline(body, [])]))
    taken, other = graphs
    _check_alike(taken.outputs, other.outputs)
    results = [draft.declare(*spec[1:]) for spec in taken.outputs]
    draft.add_all("COND_IF", [condition.spec()], results, then_graph=taken, else_graph=other)
    return list(map(Value.held_in, results))


def _check_alike(first: Sequence[TensorSpec | Value], second: Sequence[TensorSpec | Value]) -> None:
    for a, b in zip(first, second, strict=True):
        if a.dtype != b.dtype or not same_shape(a.shape, b.shape) or a.size == 0:
            raise _ShapesDiffer


@translates("Loop")
def loop(
    limit: Value | None = None, condition: Value | None = None, *state: Value, body: Body, call: Call
) -> list[Value]:
    def turn(number: Value, going: Value, carried: Sequence[Value]) -> Sequence[Value]:
        return call.inline(body, [number, going, *carried])[: 1 + len(state) + scan_outputs]

    if limit is None and condition is None:
        raise ValueError("it has no trip count and no condition, so it would never end")
    scan_outputs = max(len(call.node.outputs) - len(state), 0)
    limit, condition = (x and x.reshape() for x in (limit, condition))
    return _Loop(turn, limit, condition, state, scan_outputs).results(len(body.nodes))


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
    state, zeros = inputs[:-num_scan_inputs], [0] * num_scan_inputs
    scanned = zip(inputs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=True)
    sequences = [(x.flipped(axis) if backward else x).moveaxis(axis, 0) for x, axis, backward in scanned]
    length = sequences[0].shape[0]
    if any(x.shape[0] != length for x in sequences):
        raise ValueError(f"the scanned inputs must be equally long, but are {[x.shape[0] for x in sequences]}")

    def turn(number: Value, going: Value, carried: Sequence[Value]) -> Sequence[Value]:
        rows = (take(x, number) if length else full(x.shape[1:], 0, x.dtype) for x in sequences)
        return [going, *call.inline(body, [*carried, *rows])]

    zeros = [0] * (len(body.outputs) - len(state))
    results = _Loop(turn, Value.of_sizes(length), None, state, len(zeros)).results(len(body.nodes))
    outputs = zip(results[len(state) :], scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return [*results[: len(state)], *((x.flipped(0) if back else x).moveaxis(0, axis) for x, axis, back in outputs)]


class _Sketch(NamedTuple):
    """What translating one turn on its own shows."""

    rows: Sequence[Value]  # the scan outputs
    keeps_going: bool  # the body never ends the loop


class _Loop(NamedTuple):
    turn: Turn
    limit: Value | None
    condition: Value | None
    state: Sequence[Value]
    scan_outputs: int  # how many it has

    def results(self, nodes_a_turn: int) -> list[Value]:
        # Unrolled turns leave more to the host, which can do what the device cannot, such as float64.
        host_can_count = all(x.is_switch for x in (self.limit, self.condition) if x is not None)
        reasons_to_unroll = (UnsupportedError,) if host_can_count else ()
        with suppress(_ShapesDiffer, ReadInSubgraph, InvalidGraphError, *reasons_to_unroll):
            sketch = self._sketch()
            starts = self.condition is None or self.condition.number() == 1
            is_counted = self.limit is not None and starts and sketch.keeps_going
            known = self.limit.number() if self.limit is not None and is_counted else None
            if known is None or known * nodes_a_turn > _MOST_UNROLLED_NODES:
                return self._on_device(sketch, is_counted)
        return self._unrolled()

    def _sketch(self) -> _Sketch:
        draft = current_import.get()
        with draft.subgraph():
            number, going, *state = (Value.held_in(draft.declare(x.shape, x.dtype)) for x in self._first())
            again, *results = self.turn(number, going, state)
        _check_alike(results[: len(state)], state)
        passed_on = again.stored is not None and again.stored is going.stored
        return _Sketch(results[len(state) :], self.condition is None or passed_on or again.number() == 1)

    def _first(self) -> list[Value]:
        """What the first turn takes."""
        return [Value.of(0, INT64), self.condition or Value.of(True, BOOL), *self.state]

    def _on_device(self, sketch: _Sketch, is_counted: bool) -> list[Value]:
        if not sketch.rows:
            return self._while([])[2:]
        # The scan outputs need their length first. If the body decides that, a first run of the loop counts the turns.
        turns = clipped(size_in(self.limit if self.limit is not None and is_counted else self._while([])[0]), 0)
        shapes = [(turns, *row.shape) for row in sketch.rows]
        if turns == 0:
            return [*self.state, *(Value.empty(shape, x.dtype) for shape, x in zip(shapes, sketch.rows, strict=True))]
        tables = [full((1, turns, math.prod(row.shape)), 0, row.dtype) for row in sketch.rows]
        _check_alike(tables, tables)
        results = self._while(tables)[2:]
        stacked = (x.reshape(*shape) for x, shape in zip(results[len(self.state) :], shapes, strict=True))
        return [*results[: len(self.state)], *stacked]

    def _while(self, tables: Sequence[Value]) -> list[Value]:
        """The last values of what `_first` gives, and the tables, in which each turn has filled a row."""
        draft, first = current_import.get(), [*self._first(), *tables]

        def declared() -> list[TensorSpec]:
            return [draft.declare(x.shape, x.dtype) for x in first]

        with draft.subgraph() as finish:
            number, going, *_ = map(Value.held_in, inputs := declared())
            test = finish(inputs, [(going if self.limit is None else going & (number < self.limit)).spec()])
        with draft.subgraph() as finish:
            number, going, *carried = map(Value.held_in, inputs := declared())
            kept = len(self.state)
            again, *results = self.turn(number, going, carried[:kept])
            filled = (_with_row(table, number, row) for table, row in zip(carried[kept:], results[kept:], strict=False))
            outputs = [number + 1, going if self.condition is None else again.reshape(), *results[:kept], *filled]
            body = finish(inputs, [x.spec() for x in outputs])
        ends = draft.add_all("WHILE_LOOP", [x.spec() for x in first], declared(), cond_graph=test, body_graph=body)
        return list(map(Value.held_in, ends))

    def _unrolled(self) -> list[Value]:
        (_, going, *state), rows = self._first(), []
        for number in count() if self.limit is None else range(integer(self.limit)):
            if self.condition is not None and not integer(going):
                break
            going, *results = self.turn(Value.of(number, INT64), going, state)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        if rows:
            return [*state, *(stack(parts, 0) for parts in zip(*rows, strict=True))]
        unused: Sequence[Value] = ()
        if self.scan_outputs:
            with current_import.get().subgraph():  # a turn that is never run gives their shapes
                unused = self.turn(Value.of(0, INT64), going, state)[1 + len(state) :]
        return [*state, *(Value.empty((0, *row.shape), row.dtype) for row in unused)]


def _with_row(table: Value, number: Value, row: Value) -> Value:
    operands = [table, number.reshape(1, 1), row.reshape(1, 1, table.shape[2])]
    return emit("PUT", operands, table.shape, table.dtype, in_place=True)
