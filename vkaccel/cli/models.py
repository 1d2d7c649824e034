"""From a model's file and the options about its inputs, to a Graph with fixed shapes."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vkaccel.cli import arrays
from vkaccel.cli.report import printable
from vkaccel.errors import InputError, InvalidGraphError
from vkaccel.formats import read_model
from vkaccel.graph.arrays import conformed
from vkaccel.graph.dtypes import Array, Shape
from vkaccel.graph.ir import ANY_AXES, Graph, NeedsValues, TensorSpec
from vkaccel.lowering.planner import Family
from vkaccel.passes import prepare
from vkaccel.runtime.program import check_names

Options = Sequence[str] | None


class Fixed(NamedTuple):
    graph: Graph
    given: dict[str, Array]
    family: Family | None  # if `load` would plan the model for shapes that vary

    def inputs(self) -> dict[str, Array]:
        """Those that were not given are random."""
        random = np.random.default_rng(0)
        return {
            x.name: self.given[x.name] if x.name in self.given else arrays.made_up(x, random) for x in self.graph.inputs
        }


def fixed(path: Path, inputs: Options, constants: Options, dims: Options, make_up: bool) -> Fixed:
    """With `make_up`, inputs may be left out."""
    model = read_model(path)
    frozen = arrays.read_named(constants or [], model.inputs)
    model = prepare(model, frozen) if isinstance(model, Graph) else model.frozen(frozen)
    given = arrays.read_named(inputs or [], model.inputs)
    if not make_up:
        check_names(model.inputs, given)
    given = {x.name: conformed(given[x.name], *x[1:], f"input {x.name!r}") for x in model.inputs if x.name in given}
    shapes, known = _shapes(model.inputs, given, dims or []), dict[str, Array]()
    while not isinstance(model, Graph):
        varies = bool(known) or shapes != [spec.shape for spec in model.inputs]
        try:
            return Fixed(model.graph(shapes, known), given, Family() if varies else None)
        except NeedsValues as need:
            if absent := sorted(need.names - given.keys()):
                raise InputError(f"the values of {absent} decide a shape, so give them with --input") from None
            known |= {name: given[name] for name in need.names}
        except InvalidGraphError as error:
            if not varies:
                raise
            raise InputError(f"the model cannot take inputs of shapes {list(map(list, shapes))}: {error}") from error
    return Fixed(model, given, None)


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
