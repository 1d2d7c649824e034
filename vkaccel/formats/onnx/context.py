"""The state of one import: the Graph so far, its Symbolic sizes, and the tensors whose values the host has read."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import INT32
from vkaccel.graph.ir import Graph
from vkaccel.plan.evaluation import Contents, elements_of
from vkaccel.plan.specs import TensorSpec
from vkaccel.plan.symbolic import ANY_INT64, Element, Trace

_MOST_GUESSES = 8  # for one node


class NeedsValues(Exception):
    """A size depends on a Read whose values are not known yet. The Graph so far ends in that Read."""


class ReadInSubgraph(Exception):
    """A size depends on a value that changes from turn to turn, or that only one branch computes."""


class Import(Draft):
    def __init__(self, start: Graph | None, trace: Trace, contents: Contents | None) -> None:
        """With no `contents`, it takes every element that it reads to be 1."""
        super().__init__(start)
        self.operators += start.operators if start else ()
        self.trace, self._contents = trace, contents
        self.inputs: set[str] = set()
        self.on_host: dict[Any, Any] = {}  # what `Value.on_host` has found
        self.guesses = 0  # how often it has used a value that was only taken to be 1
        self._reads = Counter[str]()  # by the node that asked
        self._phase = 0

    def read(self, spec: TensorSpec) -> list[int]:
        """The elements of a tensor, as sizes. The host has an input's before a run, and waits for any other's."""
        shape = tuple(map(int, spec.shape))
        if spec.name in self.in_subgraphs:
            raise ReadInSubgraph
        # A Read's key does not depend on the plan, so that one plan can go on from what another has read.
        key: Hashable = self.stem, self._reads[self.stem], spec.dtype.name, shape
        self._reads[self.stem] += 1
        if spec.name in self.inputs and (values := self._known(spec.name, spec)) is not None:
            key, phase = spec.name, 0
        else:
            with self.outermost():
                self.add_all("READ", [spec], [], key=key)
            self._phase = phase = self._phase + 1
            if (values := self._known(key, spec)) is None:
                raise NeedsValues
        interval = (-(2**31), 2**31 - 1) if spec.dtype == INT32 else ANY_INT64
        return [self.trace.given(Element(key, place), value, interval, phase) for place, value in enumerate(values)]

    def _known(self, key: Hashable, spec: TensorSpec) -> Sequence[int] | None:
        if self._contents is None:  # a loop that reads its condition would never end on guesses
            return elements_of(np.ones(spec.size, spec.dtype)) if self._reads[self.stem] <= _MOST_GUESSES else None
        with suppress(KeyError):
            return self._contents[key]
        return None


current_import: ContextVar[Import] = ContextVar("current_import")
