from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import vkaccel
from tests.support import matmul_graph
from vkaccel import InputError, InvalidGraphError, TensorSpec, UnsupportedError
from vkaccel.formats.tosa import schema
from vkaccel.graph.arrays import converted
from vkaccel.graph.ir import Operator
from vkaccel.graph.rules import RULES
from vkaccel.lowering.admission import admit
from vkaccel.lowering.operators import CONTROL_FLOW, LOWERINGS
from vkaccel.passes import prepare

GRAPH = matmul_graph(1, 2, 3, 4)
(MATMUL,) = GRAPH.operators
ZERO, OTHER_ZERO = GRAPH.constants


def with_tensor(name, shape, dtype=np.float32):
    return replace(GRAPH, tensors={**GRAPH.tensors, name: TensorSpec(name, shape, np.dtype(dtype))})


def with_zero_point(value):
    return replace(GRAPH, constants={**GRAPH.constants, ZERO: np.array([value], np.float32)})


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (with_tensor("a", (2, 3)), "MATMUL 'y': a must have rank 3"),
        (with_tensor("b", (1, 4, 4)), r"\[batch, M, K\] and \[batch, K, N\]"),
        (with_tensor("b", (2, 3, 4)), r"\[batch, M, K\] and \[batch, K, N\]"),
        (with_tensor("b", (1, 3, 4), np.float16), r"'b' \(float16"),
        (with_tensor("y", (1, 4, 2)), r"declared \[1, 4, 2\], but must be \[1, 2, 4\]"),
        (with_tensor("y", (1, 2, 4), np.int32), "declared int32, but must be float32"),
        (with_tensor(ZERO, (2,)), r"a_zp must have 1 values"),
        (with_tensor("a", (1, 0, 3)), "sizes of at least 1"),
        (with_tensor("a", (1, -1, 3)), "static shapes"),
        (with_tensor("a", (1,) * 7), "rank 7"),
        (with_tensor("a", (2**29,)), "allows at most 2,147,483,647"),
        (with_zero_point(1), "is 1.0, but must be 0"),
        (with_zero_point(1e-45), "must be 0"),
        (with_zero_point(np.nan), "must be 0"),
        (replace(GRAPH, outputs=()), "no outputs"),
        (replace(GRAPH, operators=()), "nothing gives the graph's output 'y'"),
        (replace(GRAPH, inputs=GRAPH.inputs[:1]), "nothing gives its operand 'b'"),
        (replace(GRAPH, operators=(MATMUL, MATMUL)), "'y' is given a value twice"),
        (replace(GRAPH, operators=(replace(MATMUL, inputs=("a", "b")),)), "takes 4 operands"),
        (replace(GRAPH, operators=(Operator("IDENTITY", ("y",), ("y",)),)), "cycle"),
    ],
)
def test_invalid_graphs(graph, message):
    with pytest.raises(InvalidGraphError, match=message):
        vkaccel.load(graph)


def test_zero_points_of_either_sign_are_zero():
    admit(prepare(with_zero_point(-0.0)))


def test_run_time_zero_points_are_unsupported_until_frozen():
    graph = replace(
        GRAPH, constants={OTHER_ZERO: GRAPH.constants[OTHER_ZERO]}, inputs=(*GRAPH.inputs, GRAPH.tensors[ZERO])
    )
    with pytest.raises(UnsupportedError, match=r"a_zp .* only at run time.*constants="):
        vkaccel.load(graph)
    admit(prepare(graph, {ZERO: [0]}))
    with pytest.raises(InvalidGraphError, match="must be 0"):
        vkaccel.load(graph, constants={ZERO: [2]})


def test_validity_is_checked_before_support():
    graph = with_tensor("z", (1, 2, 4))
    graph = replace(
        graph,
        operators=(Operator("CUSTOM", ("y",), ("z",), {"operator_name": "Warp", "domain_name": "acme"}), MATMUL),
        outputs=(graph.tensors["z"],),
    )
    assert [operator.kind for operator in prepare(graph).operators] == ["MATMUL", "CUSTOM"]
    with pytest.raises(UnsupportedError, match="CUSTOM 'Warp' of domain 'acme'"):
        vkaccel.load(graph)
    with pytest.raises(InvalidGraphError):
        vkaccel.load(replace(graph, constants=with_zero_point(1).constants))


def test_the_builder_infers_shapes_and_names_mistakes():
    builder = vkaccel.GraphBuilder()
    a = builder.input("matmul_3", (2, 3, 4))
    product = builder.matmul(a, builder.constant(np.ones((2, 4, 5))))
    assert (product.shape, product.dtype, product.name) == ((2, 3, 5), np.float32, "matmul_4")
    with pytest.raises(InvalidGraphError, match="batch, K, N"):
        builder.matmul(a, a)
    with pytest.raises(InputError, match="already has"):
        builder.identity(a, name=a.name)
    for foreign in (np.ones(3), GRAPH.inputs[0]):
        with pytest.raises(InputError, match="not a tensor of this builder"):
            builder.identity(foreign)


@pytest.mark.parametrize(
    ("value", "source", "target", "survives"),
    [
        (0.1, np.float64, np.float32, True),
        (1e-300, np.float64, np.float32, True),
        (np.inf, np.float64, np.float16, True),
        (np.nan, np.float32, ml_dtypes.float8_e4m3fn, True),
        (3, np.float64, np.int8, True),
        (1, np.int64, bool, True),
        (-8, np.int8, ml_dtypes.int4, True),
        (1.5, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, True),
        (1e5, np.float32, np.float16, False),
        (1000, np.float32, ml_dtypes.float8_e4m3fn, False),
        (np.inf, np.float32, ml_dtypes.float8_e4m3fn, False),
        (2**24 + 1, np.int64, np.float32, False),
        (2**60 + 1, np.int64, np.float32, False),
        (2**63, np.uint64, np.int64, False),
        (200, np.uint8, np.int8, False),
        (8, np.int8, ml_dtypes.int4, False),
        (0.5, np.float32, np.int32, False),
        (np.nan, np.float32, np.int32, False),
        (2, np.int32, bool, False),
    ],
)
def test_conversion_keeps_every_value_or_refuses(value, source, target, survives):
    array = np.array([value], source)
    if survives:
        result = converted(array, np.dtype(target), "x")
        assert result.dtype == target
        np.testing.assert_allclose(result.astype(float), array.astype(float), rtol=1e-7, atol=1e-200)
    else:
        with pytest.raises(InputError, match="does not fit"):
            converted(array, np.dtype(target), "x")


@pytest.mark.parametrize(
    ("add", "error", "message"),
    [
        (lambda b, x: b.operator("GELU", x), InputError, "no operator 'GELU'"),
        (lambda b, x: b.reduce_sum(x), InputError, "needs axis="),
        (lambda b, x: b.reduce_sum(x, 1), InputError, "pass attributes by name"),
        (lambda b, x: b.reduce_sum(x, axis=1.5), InputError, "axis=1.5; it wants integer"),
        (lambda b, x: b.reduce_sum(x, axis=-1), InvalidGraphError, "axis is -1"),
        (lambda b, x: b.maximum(x, x, nan_mode="skip"), InputError, "PROPAGATE or IGNORE"),
        (lambda b, x: b.abs(x, axis=0), InputError, "has no 'axis'"),
        (lambda b, x: b.add(x), InputError, "needs its operand 'input2'"),
        (lambda b, x: b.add(x, [1.0]), InvalidGraphError, "one rank"),
        (lambda b, x: b.cast(x), InputError, "needs dtype= one of"),
        (lambda b, x: b.clz(x), InvalidGraphError, "must be int32"),
        (lambda b, x: b.variable_read("v"), InvalidGraphError, "no variable named 'v'"),
        (lambda b, x: b.variable_write(b.variable("v", 0.0), x), InvalidGraphError, "cannot hold"),
        (lambda b, x: b.max_pool2d(x, kernel=(2, 2), stride=(2, 2)), InvalidGraphError, "stride 2 leaves 1 over"),
        (lambda b, x: b.max_pool2d(x, kernel=(9000, 1)), InvalidGraphError, "from 1 to 8192"),
    ],
)
def test_builder_mistakes_are_named(add, error, message):
    builder = vkaccel.GraphBuilder()
    with pytest.raises(error, match=message):
        add(builder, builder.input("x", (1, 5, 4, 3)))


def test_every_operator_of_tosa_has_a_rule_and_a_lowering():
    standard = {kind for code, kind in schema.OPERATORS.items() if code <= 75}
    assert standard - RULES.keys() == {"CONST", "CONST_SHAPE", "VARIABLE", "CUSTOM"}
    assert RULES.keys() <= LOWERINGS.keys() | CONTROL_FLOW.keys()


def test_control_flow_nests_six_deep():
    def nested(depth):
        builder = vkaccel.GraphBuilder()
        x = builder.input("x", (), bool)
        inner = depth and nested(depth - 1)
        return builder.build(*(builder.cond_if(x, x, then_graph=inner, else_graph=inner) if depth else [x]))

    admit(nested(6))
    with pytest.raises(InvalidGraphError, match="more than 6 deep"):
        nested(7)


def test_plain_values_keep_their_dtype_when_no_tensor_settles_it():
    builder = vkaccel.GraphBuilder()
    assert builder.select(builder.input("c", (1,), bool), [1.0], [0]).dtype == np.float32
