"""Describes the tensors of one dispatch to shaders/include/tensors.glsl: its axes, runs, windows and alignments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from vkaccel.errors import UnsupportedError
from vkaccel.lowering.formula import MicroProgram, type_code
from vkaccel.lowering.planner import WORK_PER_BYTE, Planner
from vkaccel.lowering.views import View, dense_strides, merged
from vkaccel.plan.plan import VECTOR_BYTES, Dispatch, Window
from vkaccel.plan.sizes import (
    ceil_div,
    common_factor,
    computed,
    is_at_least,
    is_multiple,
    is_static,
    maximum,
    minimum,
    round_up,
    same,
)
from vkaccel.plan.specs import Shape
from vkaccel.spirv import codes

MAX_RUN_BYTES = 64
_TARGET_BINDING, _FIRST_SOURCE_BINDING = 1, 2
# By the strides of a row. A Symbolic one matches none of these.
_ACCESSES: dict[Shape, str] = {(): "REPEATED", (0,): "REPEATED", (1,): "FORWARD", (-1,): "BACKWARD"}


def divisor(value: int) -> tuple[int, int, int]:
    """As `Divisor` in shaders/include/common.glsl."""
    return value, computed(_multiplier, value), computed(_shift, value)


def _shift(divisor: int) -> int:
    return (divisor - 1).bit_length()


def _multiplier(divisor: int) -> int:
    return ceil_div(2**31 << _shift(divisor), divisor)


def longest_run(views: Iterable[View], length: int) -> int:
    """Enough elements to fill a vector with the narrowest type, or fewer where that suits a short row better."""
    sizes = [view.dtype.itemsize for view in views]
    run = max(4, min(VECTOR_BYTES // min(sizes), MAX_RUN_BYTES // max(sizes)))
    if not is_static(length):
        return run
    while run > 4 and length % run and (length < run or (length % 4 == 0 and length < 8 * run)):
        run //= 2
    return run if length > 1 else 1


class Operand(NamedTuple):
    """A tensor that a kernel moves through in some way of its own."""

    view: View  # over the axes of the dispatch; or with no axes, the element that the kernel counts from
    reach: View  # all that the kernel needs
    steps: Sequence[int] = ()  # each of the kernel's own moves is a multiple of one of these


class Launch:
    """`rows` says how the axes become rows:

    "columns"  The last axis is a row, and runs start at its start.
    "aligned"  The same, but runs follow the target's alignment.
    "kept"     As "aligned", but short rows are joined, and a target that is not contiguous has rows of one element.
    "free"     As "kept", after merging all axes that can be.
    """

    def __init__(
        self,
        planner: Planner,
        target: View | Operand,
        own: Sequence[View | Operand] = (),
        program: MicroProgram | None = None,
        *,
        rows: Literal["columns", "aligned", "kept", "free"] = "columns",
        run: int | None = None,
    ) -> None:
        self._planner, self._program, self._first_operand = planner, program, len(own)
        tensors = dict(enumerate([*own, *(program.operands if program else ())]))
        for table in program.tables if program else ():
            tensors[codes()["MAX_SOURCES"] - 1] = Operand(table.transposed(()), table)
        self._target = codes()["MAX_SOURCES"]
        tensors[self._target] = target
        self._operands = {slot: t if isinstance(t, Operand) else Operand(t, t) for slot, t in tensors.items()}

        rank = len(self._operands[self._target].view.shape)
        views = {slot: operand.view for slot, operand in self._operands.items() if len(operand.view.shape) == rank}
        merging = {"free": rank, "kept": 0}.get(rows, rank - 1)
        self._views = dict(zip(views, merged(list(views.values()), merging), strict=True))
        self.shape = self._views[self._target].shape
        self._row_rank = self._chosen_row_rank() if rows in ("kept", "free") else len(self.shape) - 1
        self.rows, self.length = math.prod(self.shape[: self._row_rank]), math.prod(self.shape[self._row_rank :])
        self.run = run or longest_run((operand.view for operand in self._operands.values()), self.length)
        self._follows_target = rows != "columns"

        self._windows = {
            slot: planner.window(o.reach, written=slot == self._target) for slot, o in self._operands.items()
        }
        start, *moves = self._moves(self._target)
        grain = common_factor(self.run, *moves) if is_static(start) else common_factor(self.run, start, *moves)
        lead = self.run - grain + start % grain if self._follows_target else 0
        self.runs = ceil_div(lead + self.length, self.run)
        self._edges = lead > 0 or not is_multiple(self.length, self.run)
        view, reach, _ = self._operands[self._target]
        if rows == "free" and same(self.rows, 1) and not lead and view is reach and view.ends_storage:
            into_padding = view._replace(shape=(round_up(self.length, self.run),), strides=(1,))
            self._edges, self._windows[self._target] = False, planner.window(into_padding, written=True)

    @property
    def traffic(self) -> int:
        """The work that goes with loading and storing each run once."""
        each = sum(view.dtype.itemsize for view in self._views.values()) * WORK_PER_BYTE
        return self.rows * self.runs * self.run * (each + 16 * len(self._program.steps if self._program else ()))

    def items(
        self,
        kernel: str,
        count: int,
        constants: Mapping[str, int],
        parameters: Mapping[str, Any],
        *,
        trips_each: int = 0,
        work: int = 0,
        windows: Mapping[int, Window] | None = None,
    ) -> Dispatch:
        """For a kernel that includes items.glsl. `trips_each` are those of the loops within one item."""
        limits = self._planner.limits
        # A CPU starts a workgroup slowly and has few cores to keep busy. A GPU is the reverse.
        width, busy, most = (limits.lanes, 16, 128) if self._planner.on_cpu else (128, 2048, 4)
        affordable = most // maximum(1, trips_each // 8), limits.max_loop_trips // (2 + trips_each)
        trips = maximum(1, minimum(count // (width * busy), *affordable))
        return self.dispatch(
            kernel,
            {"WIDTH": width, **constants},
            {"items": count, "trips": trips, **parameters},
            (ceil_div(count, width * trips), 1, 1),
            trips * (1 + trips_each),
            work,
            windows,
        )

    def dispatch(
        self,
        kernel: str,
        constants: Mapping[str, int],
        parameters: Mapping[str, Any],
        workgroups: tuple[int, int, int],
        loop_trips: int,
        work: int,
        windows: Mapping[int, Window] | None = None,
    ) -> Dispatch:
        """`work` is that beyond the traffic. `windows` are the kernel's own."""
        slots, most_axes = range(self._target + 1), codes()["MAX_RANK"]
        if len(self.shape) > most_axes:
            raise UnsupportedError(f"its tensors need {len(self.shape)} axes, and a kernel has {most_axes}; use fewer")
        constants = {
            "RANK": len(self.shape),
            "ROW_RANK": self._row_rank,
            "RUN": self.run,
            "EDGES": self._edges,
            **constants,
        }
        constants |= {f"FORM_{slot}": self._form(slot) for slot in self._operands}
        strides = (self._views[slot].strides if slot in self._views else () for slot in slots)
        parameters = {
            "sizes": list(map(divisor, self.shape)),
            "row_length": self.length,
            "offsets": [self._offset(slot) if slot in self._operands else 0 for slot in slots],
            "last_vectors": [
                self._windows[slot].nbytes // VECTOR_BYTES - 1 if slot in self._windows else 0 for slot in slots
            ],
            "strides": [(*each, *[0] * (most_axes - len(each))) for each in strides],
            **parameters,
        }
        if program := self._program:
            constants |= {f"STEP_{number}": word for number, word in enumerate(program.steps)}
            constants |= {
                "FIRST_OPERAND": self._first_operand,
                "OPERANDS": len(program.operands),
                "RESULT": program.result,
            }
            constants |= {"IMMEDIATES": len(program.immediates), "STEPS": len(program.steps)}
            opcodes = sum({1 << (word & 0xFF) for word in program.steps})
            constants |= {f"OPCODES_{word}": (opcodes >> 32 * word) % 2**32 for word in range(3)}
            parameters["immediates"] = program.immediates
        bound = {
            _TARGET_BINDING if slot == self._target else _FIRST_SOURCE_BINDING + slot: w
            for slot, w in self._windows.items()
        }
        chosen = self._planner.kernel(kernel, constants)
        return Dispatch(chosen, {**bound, **(windows or {})}, parameters, workgroups, loop_trips, work + self.traffic)

    def _chosen_row_rank(self) -> int:
        target, rank = self._views[self._target], len(self.shape)
        dense = dense_strides(self.shape)
        while rank and (same(self.shape[rank - 1], 1) or same(target.strides[rank - 1], dense[rank - 1])):
            rank -= 1
            length = math.prod(self.shape[rank:])
            if is_multiple(length, 4) or is_at_least(length * target.dtype.itemsize, 4 * VECTOR_BYTES):
                break
        return rank

    def _offset(self, slot: int) -> int:
        view = self._operands[slot].view
        return view.offset - self._windows[slot].offset // view.dtype.itemsize

    def _moves(self, slot: int) -> list[int]:
        """Where a tensor's first row starts, and the moves that lead to the others."""
        strides = self._views[slot].strides[: self._row_rank] if slot in self._views else ()
        return [self._offset(slot), *strides, *self._operands[slot].steps]

    def _access(self, slot: int) -> str:
        view = self._views[slot]
        axes = slice(self._row_rank, None)
        (row,) = merged([view._replace(shape=view.shape[axes], strides=view.strides[axes])])
        return _ACCESSES.get(row.strides, "SCATTERED")

    def _form(self, slot: int) -> int:
        dtype, moves = self._operands[slot].view.dtype, self._moves(slot)
        access = self._access(slot) if slot in self._views and slot != self._target else "FORWARD"
        if slot in self._views and self.run > 1:
            if self._follows_target:
                # Only how the tensor lies relative to the target matters, since runs are aligned there.
                target, shared = self._moves(self._target), 1 + self._row_rank
                sign = 1 if access == "BACKWARD" else -1
                relative = [own + sign * other for own, other in zip(moves[:shared], target[:shared], strict=True)]
                moves = [0] if slot == self._target else [*relative, *moves[shared:], *target[shared:]]
            moves[0] += access == "BACKWARD"
            moves.append(self.run)
        elif slot == self._target:
            moves = [1]
        alignment = math.gcd(VECTOR_BYTES, common_factor(*moves) * dtype.itemsize)
        if access in ("REPEATED", "SCATTERED") and not self._operands[slot].steps:
            alignment = dtype.itemsize  # it does not matter, so it should not tell pipelines apart
        one_row = slot in self._views and all(same(x, 0) for x in self._views[slot].strides[: self._row_rank])
        return type_code(dtype) | codes()[f"ACCESS_{access}"] << 8 | alignment << 16 | one_row << 24
