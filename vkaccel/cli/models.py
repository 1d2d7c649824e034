"""A model's file together with the options about its inputs."""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vkaccel.cli import arrays
from vkaccel.cli.report import printable
from vkaccel.compiler import Options, checked, planner_for
from vkaccel.errors import InputError, InvalidGraphError
from vkaccel.formats import read_model
from vkaccel.graph.arrays import conformed
from vkaccel.graph.ir import ANY_AXES, Graph
from vkaccel.passes import prepare
from vkaccel.plan.evaluation import Contents, elements_of
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Plan
from vkaccel.plan.specs import Array, Shape, TensorSpec
from vkaccel.plan.symbolic import Trace
from vkaccel.runtime.arguments import check_names

if TYPE_CHECKING:
    from vkaccel.formats.onnx.model import OnnxModel

Named = Sequence[str] | None


class Request(NamedTuple):
    model: "Graph | OnnxModel"
    shapes: list[Shape]
    given: dict[str, Array]

    def graph(self) -> Graph:
        """At these shapes. It ends early, with no outputs, if the device has to compute a size."""
        if isinstance(self.model, Graph):
            return self.model
        try:
            return self.model.graph(Trace(exact=True), self.shapes, _GivenContents(self))
        except InvalidGraphError as error:
            if self.shapes == [spec.shape for spec in self.model.inputs]:
                raise
            shapes = list(map(list, self.shapes))
            raise InputError(f"the model cannot take inputs of shapes {shapes}: {error}") from error

    def planner(self, options: Options, contents: Contents | None = None) -> Callable[[DeviceLimits], Plan]:
        """It plans as `load` would."""
        plan = planner_for(checked(self.model), options)
        return lambda limits: plan(limits, self.shapes, contents or _GivenContents(self))

    def inputs(self) -> dict[str, Array]:
        """Those that were not given are random, unless they decide a shape."""
        if len(self.given) < len(self.shapes):
            self.graph()
        random = np.random.default_rng(0)
        specs = (spec._replace(shape=shape) for spec, shape in zip(self.model.inputs, self.shapes, strict=True))
        return {x.name: self.given[x.name] if x.name in self.given else arrays.made_up(x, random) for x in specs}


class _GivenContents(dict[Hashable, Sequence[int]]):
    def __init__(self, request: Request) -> None:
        self._request = request

    def __missing__(self, name: Hashable) -> Sequence[int]:
        if all(spec.name != name for spec in self._request.model.inputs):
            raise KeyError(name)
        if name not in self._request.given:
            raise InputError(f"the values of {[name]} decide a shape, so give them with --input")
        return elements_of(self._request.given[str(name)])


def requested(path: Path, inputs: Named, constants: Named, dims: Named, make_up: bool) -> Request:
    """With `make_up`, inputs may be left out."""
    model = read_model(path)
    frozen = arrays.read_named(constants or [], model.inputs)
    model = prepare(model, frozen) if isinstance(model, Graph) else model.frozen(frozen)
    given = arrays.read_named(inputs or [], model.inputs)
    if not make_up:
        check_names(model.inputs, given)
    given = {x.name: conformed(given[x.name], *x[1:], f"input {x.name!r}") for x in model.inputs if x.name in given}
    return Request(model, _shapes(model.inputs, given, dims or []), given)


def _shapes(specs: Sequence[TensorSpec], given: Mapping[str, Array], dims: Sequence[str]) -> list[Shape]:
    symbols: dict[object, None] = dict.fromkeys(
        size for spec in specs for size in spec.shape if not isinstance(size, int)
    )
    sizes: dict[object, int] = {}
    for spec in specs:
        if spec.name in given:
            sizes |= zip(spec.shape, np.shape(given[spec.name]), strict=False)
        elif spec.shape == tuple[object, ...](ANY_AXES):
            raise InputError(f"input {spec.name!r} has no declared rank, so give it with --input")
    for option in dims:
        name, _, size = option.rpartition("=")
        if name not in symbols or not size.isdecimal() or len(size) > 10:
            raise InputError(f"{option!r} is not NAME=SIZE with a symbolic dimension; the model has {list(symbols)}")
        sizes[name] = int(size)
    if unset := [symbol for symbol in symbols if symbol not in sizes and symbol != ANY_AXES[0]]:
        print(printable(f"vkaccel: taking 1 for {unset}; --dim NAME=SIZE sets another size."), file=sys.stderr)
    return [
        given[name].shape if name in given else tuple(sizes.get(size, 1) if size in symbols else size for size in shape)
        for name, shape, _ in specs
    ]
