"""A seeded slice of the fuzzing, and files made to be costly."""

import numpy as np
import pytest

import vkaccel
from tests.fuzz import targets
from tests.onnx.models import parsed
from vkaccel import formats
from vkaccel.graph.ir import Graph, Operator
from vkaccel.plan.specs import TensorSpec


@pytest.mark.parametrize("kind", ["tosa", "onnx"])
def test_mutated_files_give_a_graph_or_an_error(kind):
    graphs = [targets.accepted(targets.mutated(kind, number)) for number in range(1000)]
    assert 20 < sum(graph is not None for graph in graphs) < 900


def fanned_out(width, depth):
    """A small graph whose subgraphs, written out, have about width ** depth operators."""
    flag = TensorSpec("flag", (), np.dtype(bool))
    graph = Graph({"flag": flag}, {}, (), (flag,), (flag,))
    for _ in range(depth):
        specs, branches = (
            [flag._replace(name=f"t{n}") for n in range(width)],
            {"then_graph": graph, "else_graph": graph},
        )
        operators = tuple(Operator("COND_IF", ("flag", "flag"), (spec.name,), branches) for spec in specs)
        graph = Graph({spec.name: spec for spec in (flag, *specs)}, {}, operators, (flag,), (specs[0],))
    return graph


def test_subgraphs_that_are_shared_until_they_are_huge(tmp_path):
    graph = fanned_out(30, 6)
    vkaccel.Graph.save(graph, tmp_path / "m.tosa")
    with pytest.raises(vkaccel.UnsupportedError, match="over 200,000 operators"):
        vkaccel.load(graph)
    with pytest.raises(vkaccel.UnsupportedError, match="grows over 16 times"):
        vkaccel.load(tmp_path / "m.tosa")


def test_one_long_name_used_many_times(tmp_path):
    builder = vkaccel.GraphBuilder()
    x = builder.input("x" * 10**6, (1,))
    builder.build(builder.concat(*[x] * 64, axis=0)).save(tmp_path / "m.tosa")
    with pytest.raises(vkaccel.UnsupportedError, match="grows over 16 times"):
        vkaccel.load(tmp_path / "m.tosa")


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.truncate(formats.MAX_FILE_BYTES + 1)
    with pytest.raises(vkaccel.UnsupportedError, match="the limit is 17,179,869,184"):
        vkaccel.load(tmp_path / "m")


def function(name, body):
    return f'<domain: "own", opset_import: ["": 20, "own": 1]> {name} (a) => (b) {{ {body} }}'


DOUBLING = [function(f"F{n}", f"t = own.F{n + 1}(a) b = own.F{n + 1}(t)") for n in range(28)]
ENDLESS = (
    "Loop<body = b (int64 i, bool c, float s) => (bool d, float t) { d = Identity(c) t = Unsqueeze(s, zero) }>(n, , x)"
)


@pytest.mark.parametrize(
    ("nodes", "functions", "message"),
    [
        ("y = own.F(x)", [function("F", "b = own.F(a)")], "nested over 32 deep"),
        ("y = own.F0(x)", [*DOUBLING, function("F28", "b = Neg(a)")], "over 100,000 nodes"),
        (f"n = Constant<value_int = 999999999999>() zero = Constant<value_ints = [0]>() y = {ENDLESS}", [], "axes"),
        ("s = Constant<value_ints = [65536, 65536, 65536]>() y = Expand(x, s)", [], r"2\*\*31 elements"),
    ],
    ids=["recursion", "doubling", "loop", "shape"],
)
def test_onnx_that_would_grow_without_bound(nodes, functions, message):
    with pytest.raises(vkaccel.UnsupportedError, match=message):
        vkaccel.load(parsed(f"g (float x) => (float y) {{ {nodes} }} {' '.join(functions)}").SerializeToString())


def test_work_that_would_take_hours_is_not_planned(device):
    b = vkaccel.GraphBuilder()
    graph = b.build(b.max_pool2d(b.input("x", (1, 16383, 16383, 1), np.int8), kernel=(8192, 8192)))
    with pytest.raises(vkaccel.UnsupportedError, match="submits' worth"):
        vkaccel.load(graph, device=device)
