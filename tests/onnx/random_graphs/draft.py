"""An ONNX graph under construction, which knows the shape of each value and the sizes at which it is valid.

A size is an int, or the text of a Python expression of SYMBOLS. A guard is such an expression that must be true.
"""

import ast
import math
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

SYMBOLS = ("a", "b", "c", "d")
ONES = "k"  # This symbol counts the ones in a mask, and is in no input's shape.
MOST_ELEMENTS = 50_000
STEPS = []


class Value(NamedTuple):
    name: str
    shape: tuple
    dtype: type
    exact: bool  # Every runtime must give the same values, so a discontinuous operator may take them.

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return np.dtype(self.dtype).kind

    def moved(self, name, shape=None):
        """The result of an operator that only moves or selects elements."""
        return self._replace(name=name, shape=self.shape if shape is None else tuple(map(folded, shape)))

    def computed(self, name, shape=None):
        """The result of arithmetic, which rounds floats."""
        return self.moved(name, shape)._replace(exact=self.kind != "f")

    def resized(self, axis, *sizes):
        """The shape, with any number of sizes in place of one axis."""
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])


def step(kinds="fib", ranks=(1, 2, 3, 4), exact=False, image=False, weight=1):
    """Registers a function that extends a draft from one value. An image has a fixed number of channels."""

    def register(function):
        function.kinds, function.ranks, function.exact = kinds, ranks, exact
        function.image = image
        STEPS.extend([function] * weight)
        return function

    return register


@cache
def compiled(size):
    return compile(str(size), "<size>", "eval")


def evaluated(size, sizes):
    return eval(compiled(size), {"ceil": math.ceil}, sizes)


def folded(size):
    """An int if the size has no symbols, and otherwise text that is safe inside a longer expression."""
    try:
        return evaluated(size, {})
    except NameError:
        return size if size.isalpha() else f"({unbracketed(size)})"


def unbracketed(size):
    return ast.unparse(ast.parse(size))


def product(sizes):
    return folded(" * ".join(map(str, sizes)) or 1)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declared(value):
    shape = [size if isinstance(size, int) else unbracketed(size) for size in value.shape]
    return helper.make_tensor_value_info(value.name, code(value.dtype), shape)


class Draft:
    def __init__(self, seed, precision, stored):
        """Floats have values that `precision` can hold, in tensors of type `stored`."""
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.precision, self.float = precision, stored
        self.nodes, self.constants, self.inputs, self.fillers = [], {}, {}, {}
        self.values, self.outputs, self.guards, self.ancestors = [], [], [], {}
        self.choices, self.replay = [], []

    def choice(self, *options):
        """Choices are recorded, so that a step can be taken again with one of them changed."""
        if len(options) == 1:
            return options[0]
        index = self.replay.pop(0) if self.replay else int(self.random.integers(len(options)))
        self.choices.append(index)
        return options[index % len(options)]

    def axis(self, x):
        return self.choice(*range(x.rank))

    def size(self):
        return self.choice(*SYMBOLS, *SYMBOLS, 1, 3, 4, 8)

    def require(self, guard):
        self.guards.append(guard)

    def require_elements(self, *sizes):
        self.guards += [f"{size} > 0" for size in sizes]

    def limit(self, shape):
        self.require(f"{product(f'max({size}, 1)' for size in shape)} <= {MOST_ELEMENTS}")

    def accepts(self, sizes):
        return all(evaluated(guard, sizes) for guard in self.guards)

    def input(self, shape, dtype=None, role="data", fill=None, scale=1):
        """Equal requests get the same input. `fill` makes its array from a generator, a shape and the sizes."""
        shape, dtype = tuple(map(folded, shape)), dtype or self.float

        def at_random(random, shape, _):
            if dtype == np.bool_:
                return random.random(shape) < 0.6
            if dtype != self.float:
                return random.integers(-9, 10, shape)
            values = random.standard_normal(shape)
            if random.integers(2):
                values = np.round(values * 4) / 4  # These have ties.
            return np.asarray(values * scale).astype(self.precision)

        x = self.inputs.setdefault((shape, dtype, role), Value(f"x{len(self.inputs)}", shape, dtype, True))
        self.fillers[x.name] = fill or at_random
        self.limit(shape)
        return x

    def weights(self, *shape, role="weights", scale=1):
        """Equal requests get equal values, so that near-duplicate nodes share their operands."""
        random = np.random.default_rng([self.seed, zlib.crc32(role.encode()), *shape])
        return np.asarray(random.standard_normal(shape) * scale).astype(self.precision).astype(self.float)

    def name(self, operand):
        """Python's numbers and lists become constants of int64 or of the graph's float type."""
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, Value):
            return operand.name
        array = np.asarray(operand)
        if array.dtype == np.float64:
            array = array.astype(self.precision).astype(self.float)
        key = (array.dtype, array.shape, array.tobytes())
        return self.constants.setdefault(key, numpy_helper.from_array(array, f"c{len(self.constants)}")).name

    def op(self, kind, *operands, results=1, captured=(), **attributes):
        """Adds a node, and gives the name of its result or a list of several. Its subgraphs read `captured`."""
        inputs = [self.name(operand) for operand in operands]
        outputs = [f"v{len(self.ancestors) + number}" for number in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))
        self.ancestors |= dict.fromkeys(outputs, self.lineage([*inputs, *captured]))
        return outputs[0] if results == 1 else outputs

    def lineage(self, names):
        """The names, and those of all that they are computed from."""
        return set(names).union(*(self.ancestors.get(name, ()) for name in names))

    def cast(self, x, dtype):
        return self.op("Cast", x, to=code(dtype))

    def length(self, x, axis):
        """One size of x as a vector, in any of the ways that exporters write it."""
        match self.random.integers(3):
            case 0:
                return self.op("Shape", x, start=axis, end=axis + 1)
            case 1:
                return self.op("Slice", self.op("Shape", x), [axis], [axis + 1])
        return self.op("Unsqueeze", self.scalar_length(x, axis), [0])

    def scalar_length(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def lengths(self, x):
        return [self.length(x, axis) for axis in range(x.rank)]

    def vector(self, *parts):
        return self.op("Concat", *parts, axis=0)

    def model(self, outputs):
        """The model that computes `outputs`, without the nodes and inputs that they do not need."""
        needed = self.lineage([y.name for y in outputs])
        graph = helper.make_graph(
            [node for node in self.nodes if needed.intersection(node.output)],
            f"seed{self.seed}",
            [declared(x) for x in self.inputs.values() if x.name in needed],
            [declared(y) for y in outputs],
            [constant for constant in self.constants.values() if constant.name in needed],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
