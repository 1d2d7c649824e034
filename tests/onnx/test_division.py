"""An integer Div or Mod by zero is an error of the run that reaches it."""

import numpy as np
import pytest

import vkaccel
from tests.onnx.models import assert_agree, check, one_node, oracle, parsed, run
from vkaccel.formats import read_model
from vkaccel.lowering import lower
from vkaccel.plan.limits import TYPICAL_GPU

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
BY_ZERO = "INTDIV 'y.*division by zero"


@pytest.mark.parametrize(
    ("kind", "dtype"), [*(("Div", dtype) for dtype in INTEGERS), ("Mod", np.int64), ("Mod", np.uint8)]
)
def test_a_zero_fails_one_run_and_not_the_next(device, kind, dtype):
    a, b = np.arange(-37, 37).reshape(2, 37).astype(dtype), np.arange(1, 38).astype(dtype)
    b[0] = 1 << np.iinfo(dtype).bits - 2  # its low half is zero
    model, inputs = one_node(kind, [a, b])
    program = vkaccel.load(model.SerializeToString(), device=device)
    with pytest.raises(vkaccel.InputError, match=BY_ZERO):
        program.run(inputs | {"x1": np.append(b[:-1], dtype(0))})
    assert_agree(program.run(inputs).values(), oracle(model, inputs))


@pytest.mark.parametrize("shape", ["2", "n"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Div(x, c)",
        "y = Mod<fmod=1>(x, c)",
        "y_ = Div(c, c) y = Add(x, y_)",
        "d = Sub(x, x) y_ = Div(x, d) y = Add(x, y_)",
    ],
)
def test_a_zero_that_is_constant_or_computed(device, body, shape):
    model = parsed(f"g (int64[{shape}] x) => (int64[{shape}] y) {{ {body} }}", c=[3, 0])
    program = vkaccel.load(model.SerializeToString(), device=device)
    with pytest.raises(vkaccel.InputError, match=BY_ZERO):
        program.run({"x": [7, 8]})


def test_a_zero_in_shape_arithmetic(device):
    body = "s = Shape(x) y_ = Div(s, parts) shape = Concat<axis=0>(parts, y_) y = Reshape(x, shape)"
    model = parsed(f"g (float[n] x, int64[1] parts) => (float[a, b] y) {{ {body} }}")
    inputs = {"x": np.arange(6, dtype=np.float32), "parts": np.array([2])}
    check(device, model, inputs)
    with pytest.raises(vkaccel.InputError, match=r"INTDIV 'y.*division by zero.*'parts'"):
        run(model, inputs | {"parts": [0]}, device)


def test_only_a_branch_that_is_taken_fails(device):
    branches = "then_branch = a () => (int64[2] p) { p = Div(c, c) }, else_branch = b () => (int64[2] q) { q = Neg(c) }"
    body = f"m = ReduceMax<keepdims=0>(x) taken = Cast<to=9>(m) y = If<{branches}>(taken)"
    model = parsed(f"g (float[100] x) => (int64[2] y) {{ {body} }}", c=[3, 0])
    program = vkaccel.load(model.SerializeToString(), device=device)
    assert program.run({"x": np.zeros(100)})["y"].tolist() == [-3, 0]
    with pytest.raises(vkaccel.InputError, match=BY_ZERO):
        program.run({"x": np.ones(100)})


def test_an_empty_tensor_divides_nothing(device):
    (result,) = run(*one_node("Div", [np.zeros((0, 2), np.int64), [3, 0]]), device)
    assert result.shape == (0, 2)


def test_a_known_divisor_and_a_mean_pay_for_no_check():
    model = parsed("g (int64[9] x) => (int64[1] y) { q = Div(x, c) r = Mod(q, c) y = ReduceMean(r) }", c=[3])
    graph = read_model(model.SerializeToString()).static_graph()
    assert not lower(graph, TYPICAL_GPU).faults
