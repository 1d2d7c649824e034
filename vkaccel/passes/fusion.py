"""Groups operators that one dispatch can run into FUSED operators, whose attribute "members" lists them in order.

A group has one result, and nothing outside it uses the others. It is elementwise operators and reshapes, with either
- at most one operator that accumulates, such as a convolution: the "lead", whose epilogue the rest become; or
- reductions along the rows, whose results are broadcast back over them. That covers softmax, LayerNorm and RMSNorm
  in any spelling.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from heapq import heappop, heappush

from vkaccel.graph import inference
from vkaccel.graph.dtypes import FLOATS, FP32, REALS
from vkaccel.graph.ir import Graph, Operator
from vkaccel.graph.rules import RULES
from vkaccel.plan.sizes import same, same_shape
from vkaccel.plan.specs import TensorSpec

RESHAPES = {"IDENTITY", "RESHAPE"}
REDUCTIONS = {kind for kind, rule in RULES.items() if rule.infer is inference.reduction}
ACCUMULATORS = REDUCTIONS | {
    kind for kind, rule in RULES.items() if rule.infer in (inference.convolution, inference.pool, inference.matmul)
}
_POINTWISE = (
    inference.same,
    inference.broadcast,
    inference.clamp,
    inference.mul,
    inference.negate,
    inference.table,
    inference.rescale,
)
# An operator that checks an operand needs it in memory.
ELEMENTWISE = {kind for kind, rule in RULES.items() if rule.infer in _POINTWISE and not rule.faults} - RESHAPES
_WIDENING = ELEMENTWISE | REDUCTIONS | {"ARGMAX", "AVG_POOL2D", "MAX_POOL2D", "SUM_POOL2D"}

# About what a micro-program holds. Lowering takes a group apart again if it does not fit.
_MOST_STEPS, _MOST_TENSORS = 22, 5
_STEPS = {"IDENTITY": 0, "RESHAPE": 0, "CAST": 2, "CONVERT": 2, "CLAMP": 2, "NEGATE": 3, "RESCALE": 4, "TABLE": 12}


def skip_widening(graph: Graph) -> Graph:
    """Arithmetic reads FP16 and BF16 as they are, since a kernel widens whatever it loads."""
    narrow = {
        operator.outputs[0]: operator.inputs[0]
        for operator in graph.operators
        if operator.kind == "CONVERT"
        and graph.tensors[operator.inputs[0]].dtype in REALS
        and graph.tensors[operator.outputs[0]].dtype == FP32
    }

    def reading_narrow(operator: Operator) -> Operator:
        if operator.kind not in _WIDENING or narrow.keys().isdisjoint(operator.inputs):
            return operator
        return replace(operator, inputs=tuple(narrow.get(name, name) for name in operator.inputs))

    return replace(graph, operators=tuple(map(reading_narrow, graph.operators)))


def fuse(graph: Graph, by_rows: bool = True) -> Graph:
    grouper, operators = _Grouper(graph), []
    for index in reversed(range(len(graph.operators))):
        if index in grouper.taken:
            continue
        root = graph.operators[index]
        members = (
            [graph.operators[member] for member in grouper.group(index, by_rows)] if root.kind in ELEMENTWISE else []
        )
        if sum(member.kind not in RESHAPES for member in members) < 2:
            operators.append(root)
            continue
        grouper.taken.update(grouper.producers[member.outputs[0]] for member in members)
        size, accumulators = graph.tensors[root.outputs[0]].size, [x for x in members if x.kind in ACCUMULATORS]
        lead = next((x for x in accumulators if same(graph.tensors[x.outputs[0]].size, size)), None)
        attributes = {"members": tuple(members), "lead": lead}
        operators.append(Operator("FUSED", tuple(outside_operands(members)), root.outputs, attributes))
    return replace(graph, operators=tuple(reversed(operators)))


def taken_apart(graph: Graph, group: Operator) -> Sequence[Operator]:
    """Smaller groups for one that no dispatch suits, or else its members."""
    members: tuple[Operator, ...] = group.attributes["members"]
    alone = replace(graph, operators=members, outputs=(graph.tensors[group.outputs[0]],))
    smaller = fuse(alone, by_rows=False).operators
    return smaller if len(smaller) > 1 else members


def outside_operands(members: Sequence[Operator]) -> list[str]:
    inside = {member.outputs[0] for member in members}
    return list(dict.fromkeys(name for member in members for name in member.inputs if name not in inside))


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.taken = graph, set[int]()
        self.producers = {name: index for index, operator in enumerate(graph.operators) for name in operator.outputs}
        self._consumers = defaultdict[str, set[int]](set, {spec.name: {-1} for spec in graph.outputs})
        for index, operator in enumerate(graph.operators):
            for name in operator.reads:
                self._consumers[name].add(index)

    def group(self, root: int, by_rows: bool) -> list[int]:
        """The operators that join one whose result is the group's, in order."""
        return (self._row_group(root) if by_rows else []) or self._epilogue_group(root)

    def _epilogue_group(self, root: int) -> list[int]:
        def may_join(operator: Operator, members: list[Operator]) -> bool:
            lead = next((member for member in members if member.kind in ACCUMULATORS), None)
            if not same(self._result(operator).size, size) or (lead is not None and operator.outputs[0] in lead.inputs):
                return False
            return operator.kind in ELEMENTWISE | RESHAPES or (operator.kind in ACCUMULATORS and lead is None)

        size = self._result(self._graph.operators[root]).size
        return self._grown(root, may_join)

    def _row_group(self, root: int) -> list[int]:
        whole = self._result(self._graph.operators[root])
        length = whole.shape[-1] if whole.shape else 1

        def may_join(operator: Operator, _: list[Operator]) -> bool:
            result = self._result(operator)
            if operator.kind in REDUCTIONS:
                terms, axis = self._graph.tensors[operator.inputs[0]], operator.attributes["axis"]
                is_last = same(math.prod(terms.shape[axis + 1 :]), 1)
                if not (is_last and same(terms.size, whole.size) and same(terms.shape[axis], length)):
                    return False
                if same(result.size, whole.size):  # its rows have one element, so it would be taken for the lead
                    return False
            elif operator.kind not in ELEMENTWISE | RESHAPES:
                return False
            users = [self._result(self._graph.operators[user]) for user in self._consumers[result.name]]
            # One value a row must meet its own row: in a tensor of such values, or broadcast along the last axis.
            lined_up = all(
                same(user.size, result.size)
                or (same(user.size, whole.size) and same_shape(result.shape, (*user.shape[:-1], 1)))
                for user in users
            )
            return same(result.size, whole.size) or (same(result.size * length, whole.size) and lined_up)

        if same(length, 1):
            return []
        # What has several users and needs no reduction would be computed anew in each phase, so it stays outside.
        grown, reduced, shared = self._grown(root, may_join), set[str](), set[Operator]()
        for operator in (self._graph.operators[index] for index in grown):
            if operator.kind in REDUCTIONS or reduced.intersection(operator.inputs):
                reduced.add(operator.outputs[0])
            elif len(self._consumers[operator.outputs[0]]) > 1:
                shared.add(operator)
        if not reduced:
            return []
        return self._grown(
            root, lambda operator, _: self.producers[operator.outputs[0]] in grown and operator not in shared
        )

    def _grown(self, root: int, may_join: Callable[[Operator, list[Operator]], bool]) -> list[int]:
        """Latest first, so that an operator's users are all decided before it is."""
        joined: set[int] = set()
        members: list[Operator] = []
        candidates, seen = [-root], {root}
        while candidates:
            index = -heappop(candidates)
            operator = self._graph.operators[index]
            private = len(operator.outputs) == 1 and self._consumers[operator.outputs[0]] <= joined
            if index != root and not (private and may_join(operator, members) and self._fits([*members, operator])):
                continue
            joined.add(index)
            members.append(operator)
            for earlier in {self.producers[name] for name in operator.inputs if name in self.producers} - seen:
                seen.add(earlier)
                heappush(candidates, -earlier)
        return sorted(joined)

    def _fits(self, members: list[Operator]) -> bool:
        tensors = self._graph.tensors
        rounded = (
            self._result(m).dtype in FLOATS and self._result(m).dtype.itemsize < 4 and m.kind not in RESHAPES
            for m in members
        )
        steps = sum(_STEPS.get(member.kind, 1) for member in members) + sum(rounded)
        read = {name for member in members if member.kind in ELEMENTWISE for name in member.inputs}
        loaded = [
            name
            for name in read.difference(member.outputs[0] for member in members)
            if not same(tensors[name].size, 1) or name not in self._graph.constants
        ]
        return steps <= _MOST_STEPS and len(loaded) <= _MOST_TENSORS

    def _result(self, operator: Operator) -> TensorSpec:
        return self._graph.tensors[operator.outputs[0]]
