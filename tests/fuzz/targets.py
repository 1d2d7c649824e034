"""What the fuzzers share: the files that they start from, a mutation, and what must hold of any file."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx

import vkaccel
from tests.onnx import node_suite
from tests.onnx.validation import check_every_import
from tests.random_graphs import FAMILIES, random_network, random_use
from vkaccel.cli.arrays import made_up
from vkaccel.compiler import checked
from vkaccel.formats import read_model
from vkaccel.graph.ir import Graph
from vkaccel.plan.symbolic import Trace

MOST_BYTES = 8192
EDGES = [0, 1, 2, 3, 7, 8, 127, 128, 254, 255]
WORDS = [(n % 2**32).to_bytes(4, "little") for n in (0, 1, -1, -2, 2**31 - 1, 2**31, 65536, 8193)]
VARINTS = [b"\xff" * 9 + b"\x01", b"\x80\x80\x80\x80\x08", b"\xff" * 8 + b"\x7f", b"\x80\x80\x04"]


def _stateful():
    def subgraph(body):
        inner = vkaccel.GraphBuilder()
        return inner.build(body(inner, inner.input("x", ())))

    b = vkaccel.GraphBuilder()
    x, state = b.input("x", (1, 2, 3, 4)), b.variable("state", 1.0)
    test, double = subgraph(lambda b, x: b.greater(9, x)), subgraph(lambda b, x: b.mul(x, 2))
    (grown,) = b.while_loop(b.variable_read(state), cond_graph=test, body_graph=double)
    b.variable_write(state, b.cond_if(b.greater(grown, 0), grown, then_graph=double, else_graph=double)[0])
    return b.build(*b.attention(x, x, x, causal="top_left"))


def _with_settings_frozen(case):
    """Shapes and axes are then in the file, where a mutation can reach them."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in zip(model.graph.input, case.data_sets[0][0], strict=False):
        if isinstance(array, np.ndarray | np.generic) and array.size <= 8:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    return model.SerializeToString()


@cache
def seeds(kind):
    if kind == "onnx":
        files = [_with_settings_frozen(case) for case in node_suite.cases().values()]
    else:
        graphs = [random_use(family, seed)[0] for family in FAMILIES for seed in range(12)]
        graphs += [random_network(seed)[0] for seed in range(10)] + [_stateful()] * 10
        with tempfile.TemporaryDirectory() as folder:
            files = [graph.save(Path(folder, "m")) or Path(folder, "m").read_bytes() for graph in graphs]
    return [data for data in files if len(data) <= MOST_BYTES and accepted(data)]


def mutated(kind, number):
    random, files = np.random.default_rng(number), seeds(kind)
    data = bytearray(files[random.integers(len(files))])
    for _ in range(random.choice([1, 1, 1, 2, 3, 8])):
        at, other, length = *random.integers(len(data), size=2), random.integers(1, 17)
        match random.integers(8):
            case 0 | 1 | 2:
                data[at] = random.choice(EDGES)
            case 3:
                data[at] ^= 1 << random.integers(8)
            case 4:
                data[at] = (data[at] + random.integers(-4, 5)) % 256
            case 5:
                data[at // 4 * 4 : at // 4 * 4 + 4] = WORDS[random.integers(len(WORDS))]
            case 6:
                piece = data[other : other + length] if random.integers(2) else VARINTS[random.integers(len(VARINTS))]
                data[at : at + len(piece)] = piece
            case 7:
                data[at : at + length] = data[other : other + random.integers(17)] or b"\0"
    return bytes(data)


def accepted(data):
    """The valid Graph in a file, or None if it is refused. Any other error escapes."""
    check_every_import()
    try:
        model = checked(read_model(data))
        if isinstance(model, Graph):
            return model
        shapes = [tuple(2 if isinstance(size, str) else size for size in x.shape) for x in model.inputs]
        return model.graph(Trace(exact=True), shapes, None)
    except vkaccel.Error:
        return None


def run_if_small(data, graph):
    """Whether it ran to the end."""
    if sum(spec.nbytes for spec in (*graph.inputs, *graph.outputs, *graph.tensors.values())) > 2**22:
        return False
    try:
        with vkaccel.load(data) as program:
            program.run({spec.name: made_up(spec, np.random.default_rng(0)) for spec in graph.inputs}, timeout=10)
    except vkaccel.DeviceError:
        raise
    except (vkaccel.Error, TimeoutError):  # a loop may have been made endless
        return False
    return True
