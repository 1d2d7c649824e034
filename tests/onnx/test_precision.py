"""FP16 and BF16 stay in FP32 between arithmetic operators, and are rounded where a model says so."""

import ml_dtypes
import numpy as np
import pytest

import vkaccel
from tests.onnx.models import oracle, parsed
from tests.onnx.test_loading import dispatches
from tests.support import normal

H = np.float16
LAST = np.int64([-1])


def run(device, nodes, x, result="float16", optimize=True, **constants):
    kind = "float16" if x.dtype == H else "bfloat16"
    model = parsed(f"g ({kind}{list(x.shape)} x) => ({result}[] y) {{ {nodes} }}", opset=21, **constants)
    return vkaccel.load(model.SerializeToString(), device=device, optimize=optimize).run({"x": x})["y"]


@pytest.mark.parametrize("optimize", [True, False])
def test_squares_may_pass_the_largest_fp16(device, optimize):
    x = H([[300, 1, 2, -800], [1, 2, 3, 4]])
    moved = "t = Transpose(p) c = Concat<axis = 1>(t, t) u = Transpose(c) h = Slice(u, zero, two_rows)"
    nodes = f"p = Pow(x, two) {moved} m = ReduceMean(h, last) s = Sqrt(m) y = Div(x, s)"
    y = run(device, nodes, x, optimize=optimize, two=H(2), last=LAST, zero=[0], two_rows=[2])
    wide = x.astype(float)
    np.testing.assert_allclose(y, wide / np.sqrt((wide**2).mean(1, keepdims=True)), 1e-3)


def test_a_dequantized_value_may_pass_the_largest_fp16(device):
    nodes = "q = Cast<to = 3>(x) d = DequantizeLinear(q, scale) y = Mul(d, small)"
    assert run(device, nodes, H([127]), scale=H(1024), small=H(2**-10)).tolist() == [127]


def test_bf16_keeps_its_small_terms(device):
    x = np.array([256, 1], ml_dtypes.bfloat16)
    assert run(device, "m = ReduceMax(x) s = Add(x, m) y = Sub(s, m)", x, "bfloat16").tolist() == [256, 1]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("r = Identity(s)", 1),
        ("r = Cast<to = 10>(s)", 0),
        ("r = MatMul(s, one)", 0),
        ("t = Transpose(s) r = Gemm(t, one)", 0),
        ("p = MatMul(x, one) r = Add(p, big)", 1),
        ("p = MatMul(s, one) d = Sub(s, p) r = Add(d, big)", 1),
    ],
)
def test_casts_and_the_operands_of_a_matmul_round(device, rounding, expected):
    nodes = f"s = Add(x, big) {rounding} y = Sub(r, big)"
    assert run(device, nodes, H([[1]]), big=H(4096), one=H([[1]])).item() == expected


def test_fp16_attention_is_one_dispatch_whose_scores_do_not_overflow(device):
    nodes = "t = Transpose<perm = [0, 2, 1]>(k) z = MatMul(x, t) s = Add(z, mask) p = Softmax(s) y = MatMul(p, k)"
    k, mask = normal(0, 2, 5, 16).astype(H) - H(3), np.full((1, 1, 5), -65504, H)
    model = parsed(f"g (float16[2, 4, 16] x) => (float16[] y) {{ {nodes} }}", k=k, mask=mask)
    x = np.full((2, 4, 16), 0.5, H)
    np.testing.assert_allclose(run(device, nodes, x, k=k, mask=mask), oracle(model, {"x": x})[0], 4e-3)
    assert [dispatch.kernel.module.name.split(".")[0] for dispatch in dispatches(model, x.shape)] == ["attention"]


def test_what_only_a_matmul_reads_is_stored_in_fp16():
    nodes = "a = MatMul(x, w) b = Relu(a) t = Transpose(b) y = MatMul(w, t)"
    model = parsed(f"g (float16[64, 64] x) => (float16[] y) {{ {nodes} }}", w=normal(0, 64, 64).astype(H))
    written = [window for each in dispatches(model, (64, 64)) for window in each.windows.values() if window.written]
    assert {window.storage.spec.dtype.itemsize for window in written} == {2}
