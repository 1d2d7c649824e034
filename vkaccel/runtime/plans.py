"""The plans of one Program, and the choice of one for each run."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from vkaccel.errors import InputError, OutOfMemoryError, UnsupportedError
from vkaccel.native.deadline import Lock, within
from vkaccel.plan.evaluation import Contents, Sizes
from vkaccel.plan.specs import Shape
from vkaccel.runtime.loaded import LoadedPlan

Shapes: TypeAlias = tuple[Shape, ...]
Choice: TypeAlias = tuple[LoadedPlan, Sizes]

MOST_PLANS = 32
# A plan that is right but has kernels chosen for other sizes is used for this many runs in a row. A stray shape then
# costs no compiling, and a lasting change still gets its own kernels.
PATIENCE = 5


class Plans:
    """Threads may share it."""

    def __init__(self, load: Callable[[Shapes, Contents], LoadedPlan]) -> None:
        self._load, self._lock = load, Lock()
        self.recent: tuple[LoadedPlan, ...] = ()  # the latest first
        self._misfits = 0  # in a row

    def choose(self, shapes: Shapes, contents: Contents) -> Choice:
        known = self.recent
        choice = _best(known, shapes, contents)
        self._misfits = 0 if choice is None or choice[1].preferred else self._misfits + 1
        if choice is None:
            choice = self._new(known, shapes, contents)
        elif self._misfits > PATIENCE:
            with suppress(InputError, OutOfMemoryError, UnsupportedError):  # the plan at hand is still right
                choice = self._new(known, shapes, contents)
        if self.recent[:1] != choice[:1] and not choice[0].plan.is_partial:
            with suppress(TimeoutError):  # the order is not worth waiting for
                within(0, self._promote, choice[0])
        return choice

    def _new(self, known: tuple[LoadedPlan, ...], shapes: Shapes, contents: Contents) -> Choice:
        with self._lock:
            misfits, self._misfits = self._misfits, 0
            # Another thread may have made one meanwhile.
            if choice := _best(tuple(each for each in self.recent if each not in known), shapes, contents):
                return choice
            loaded = self._load(shapes, contents)
            sizes = loaded.evaluator(shapes, contents)
            assert sizes is not None, "a plan serves the run that it was made for"
            if loaded.plan.is_partial:  # the rest is planned after its Read, and must not be taken from a misfit
                self._misfits = misfits
            else:
                self._remember(loaded)
            return loaded, sizes

    def _promote(self, loaded: LoadedPlan) -> None:
        with self._lock:
            self._remember(loaded)

    def _remember(self, loaded: LoadedPlan) -> None:
        self.recent = (loaded, *(each for each in self.recent if each is not loaded))[:MOST_PLANS]


def _best(plans: tuple[LoadedPlan, ...], shapes: Shapes, contents: Contents) -> Choice | None:
    fallback = None
    for loaded in plans:
        if (sizes := loaded.evaluator(shapes, contents)) is not None:
            if sizes.preferred:
                return loaded, sizes
            fallback = fallback or (loaded, sizes)
    return fallback
