"""One plan for many shapes, sizes that the device computes, and control flow."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkaccel
from tests.onnx.models import assert_agree, oracle, parsed
from tests.support import normal
from vkaccel.native.api import vk
from vkaccel.runtime.plans import PATIENCE


def checked_runs(device, model, runs):
    """Returns the number of plans that they took."""
    program = vkaccel.load(model.SerializeToString(), device=device)
    for inputs in runs:
        expected = oracle(model, inputs)
        assert_agree(program.run(inputs).values(), expected)
        assert [spec.shape for spec in program.output_specs(inputs)] == [y.shape for y in expected]
    return len(program._state.plans.recent)


def decoder():
    nodes = """q = MatMul(x, w) keys = Concat<axis = 1>(past, q) t = Transpose<perm = [0, 2, 1]>(keys)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, keys)"""
    inputs = "float[b, n, 16] x, float[b, p, 16] past"
    return parsed(f"g ({inputs}) => (float[b, n, 16] y, float[b, t, 16] keys) {{ {nodes} }}", w=normal(0, 16, 16) / 8)


def test_a_growing_cache_in_tensors_takes_two_plans(any_memory_device):
    device, model = any_memory_device, decoder()
    program, past = vkaccel.load(model.SerializeToString(), device=device), device.empty((1, 0, 16), np.float32)
    for step in range(20):
        inputs = {"x": normal(step, 1, 1 if step else 5, 16), "past": past}
        out = {name: device.tensor(np.full(shape, np.nan)) for name, shape, _ in program.output_specs(inputs)}
        program.submit(inputs, out)
        assert_agree([y.numpy() for y in out.values()], oracle(model, inputs | {"past": past.numpy()}))
        past = out["keys"]
    assert len(program._state.plans.recent) == 2


def test_a_new_shape_records_no_dispatch(device, monkeypatch):
    calls = []
    for name in ("vkCmdDispatch", "vkCmdDispatchIndirect"):
        real = getattr(vk, name)
        monkeypatch.setattr(vk, name, lambda *given, real=real: calls.append(real(*given)))
    program = vkaccel.load(decoder().SerializeToString(), device=device)
    program.run({"x": normal(0, 3, 20, 16), "past": normal(1, 3, 30, 16)})
    assert calls
    calls.clear()
    inputs = {"x": normal(2, 2, 17, 16), "past": normal(3, 2, 29, 16)}
    assert_agree(program.run(inputs).values(), oracle(decoder(), inputs))
    assert not calls


def test_jobs_in_flight_keep_their_own_sizes_while_the_arena_grows(device):
    model = parsed("g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) y = MatMul(a, w) }", w=normal(0, 64, 64))
    program, runs = vkaccel.load(model.SerializeToString(), device=device), [7, 9000, 2, 20000, 33, 5, 12000]
    runs = [{"x": normal(n, n, 64)} for n in runs]
    with ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(program.submit, runs))
    for job, inputs in zip(jobs, runs, strict=True):
        assert_agree(job.result().values(), oracle(model, inputs))


BY_THE_MASK = {
    "slice": "y = Slice(x, zero, k)",
    "range": "s = Squeeze(k) f = Cast<to = 1>(s) y = Range(start, f, half)",
    "top k": "y, i = TopK(x, k)",
    "twice": "a = Slice(mask, zero, k) j = ReduceSum(a) y = Slice(x, j, k)",
}


@pytest.mark.parametrize("name", BY_THE_MASK)
def test_sizes_that_the_device_computes(device, name):
    constants = {"zero": [0], "start": np.float32(0), "half": np.float32(0.5)}
    text = f"g (float[n] x, int64[n] mask) => (float[m] y) {{ k = ReduceSum(mask) {BY_THE_MASK[name]} }}"
    random = np.random.default_rng(0)
    shares = [(100, 0.5), (90, 0.3), (3, 1), (100, 0), (100, 1), (3000, 0.9), (80, 0.6), (70, 0.2), (60, 0.7)]
    runs = [{"x": normal(n, n), "mask": (random.random(n) < share).astype(np.int64)} for n, share in shares]
    assert checked_runs(device, parsed(text, **constants), runs) <= 5


def test_a_computed_size_through_every_interface(any_memory_device):
    device = any_memory_device
    model = parsed("g (float[99] x) => (float[n] y) { s = ArgMax(x) y = Slice(x, zero, s) }", zero=[0])
    program, x = vkaccel.load(model.SerializeToString(), device=device), np.eye(99, dtype=np.float32)[40] + 1
    assert asyncio.run(program.run_async({"x": x}))["y"].tolist() == [1] * 40
    assert program.submit({"x": device.tensor(x)}, {"y": device.empty(40, x.dtype)}).result()["y"].numpy().sum() == 40
    short = device.tensor(np.zeros(39))
    with pytest.raises(vkaccel.InputError, match=r"output 'y' .*\[40\]"):
        program.submit({"x": x}, {"y": short}).result()
    assert not short.numpy().any()


def test_a_computed_size_that_the_model_cannot_take(device):
    model = parsed("g (float[12] x, int64[99] m) => (float[n] y) { k = ReduceSum(m) y = Reshape(x, k) }")
    program = vkaccel.load(model.SerializeToString(), device=device)
    for _ in range(2):
        with pytest.raises(vkaccel.InputError, match=r"Reshape 'y'.*\[99\]"):
            program.run({"x": np.ones(12), "m": np.ones(99, np.int64)})
        assert program.run({"x": np.ones(12), "m": (np.arange(99) < 12).astype(np.int64)})["y"].shape == (12,)


HALVING = """body = b (int64 i, bool c, float[n] s) => (bool d, float[n] t, float[n] row) {
    t = Mul(s, half) m = ReduceMax<keepdims = 0>(t) d = Greater(m, half) row = Neg(t) }"""


def test_a_loop_that_ends_on_its_data(device):
    node = f"y, rows = Loop<{HALVING}>(most, c, x)"
    text = f"g (float[n] x, int64 most, bool c) => (float[n] y, float[k, n] rows) {{ {node} }}"
    cases = [(100, 5, 99), (1e9, 7, 99), (1e9, 7, 4), (3, 2, 1), (1e4, 9, 99)]
    runs = [{"x": np.full(n, top, np.float32), "most": np.array(most), "c": np.array(True)} for top, n, most in cases]
    model = parsed(text, half=np.float32(0.5))
    assert checked_runs(device, model, runs) <= 2
    y, rows = vkaccel.load(model.SerializeToString(), device=device).run(runs[0] | {"c": False}).values()
    assert y.tolist() == [100] * 5 and rows.shape == (0, 5)


def test_a_scan_of_any_length(device):
    body = "body = b (float[3] s, float[3] row) => (float[3] t, float[3] u) { a = Add(s, row) t = Tanh(a) u = Neg(t) }"
    node = f"y, z = Scan<num_scan_inputs = 1, {body}>(s0, x)"
    text = f"g (float[3] s0, float[n, 3] x) => (float[3] y, float[n, 3] z) {{ {node} }}"
    runs = [{"s0": normal(0, 3), "x": normal(n, n, 3)} for n in (5, 300, 2, 1, 40)]
    assert checked_runs(device, parsed(text), runs) <= 2


def test_a_loop_whose_state_grows(device):
    body = "body = b (int64 i, bool c, float[m] s) => (bool c, float[k] t) { t = Concat<axis = 0>(s, x) }"
    model = parsed(f"g (float[n] x, int64 turns) => (float[k] y) {{ y = Loop<{body}>(turns, , x) }}")
    checked_runs(
        device, model, [{"x": normal(n, n), "turns": np.array(turns)} for n, turns in [(3, 2), (5, 2), (4, 0)]]
    )


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ("i = Cast<to = 6>(x) y = Add(x, i)", vkaccel.InvalidGraphError, "B is int32"),
        ("y = Cast<to = 6>(x)", vkaccel.InvalidGraphError, "declared float32"),
        ("y = Softmax<axis = 5>(x)", vkaccel.InvalidGraphError, "axis is 5"),
        ("y = MatMul(x, w)", vkaccel.InvalidGraphError, "MatMul 'y'"),
        ("d = Cast<to = 11>(x) e = Exp(d) y = Cast<to = 1>(e)", vkaccel.UnsupportedError, "float64"),
    ],
)
def test_what_no_shape_could_run_is_refused_at_load(nodes, error, message):
    model = parsed(f"g (float[n, 4] x) => (float[n, m] y) {{ {nodes} }}", w=normal(0, 5, 2))
    with pytest.raises(error, match=message):
        vkaccel.load(model.SerializeToString())


def test_what_only_some_shapes_can_run_is_loaded(device):
    model = parsed("g (float[n] x) => (float[m, 7] y) { r = Reshape(x, s) y = Neg(r) }", s=[-1, 7])
    assert checked_runs(device, model, [{"x": normal(n, n)} for n in (14, 70, 21)]) == 1
    with pytest.raises(vkaccel.InputError, match=r"cannot take 'x' \[15\]"):
        vkaccel.load(model.SerializeToString(), device=device).run({"x": np.zeros(15)})


def test_top_k_planned_for_long_rows_takes_short_ones(device):
    model = parsed("g (float[b, n] x) => (float[b, 2] y, int64[b, 2] i) { y, i = TopK(x, k) }", k=[2])
    checked_runs(device, model, [{"x": normal(n, 2, n)} for n in (9000, 3, 65, 64)])


def test_rows_that_a_guard_shows_to_have_one_element(device):
    model = parsed("g (float[n] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = Softmax(r) }")
    checked_runs(device, model, [{"x": normal(0, 12), "s": np.array([0, 1])}])


def test_dimensions_of_one_name_that_must_differ(device):
    nodes = "c = Concat<axis = 0>(x, w) y = Concat<axis = 1>(c, z)"
    model = parsed(f"g (float[n, 2] x, float[n, 4] z) => (float[m, 6] y) {{ {nodes} }}", w=normal(0, 2, 2))
    checked_runs(device, model, [{"x": normal(1, 3, 2), "z": normal(2, 5, 4)}])


@pytest.mark.parametrize("size", ["3", "n"])
def test_a_loop_with_float64_on_the_number_of_its_turn(device, size):
    nodes = "wide = Cast<to = 11>(i) root = Sqrt(wide) r = Cast<to = 1>(root) t = Add(s, r) d = Identity(c)"
    body = f"body = b (int64 i, bool c, float[{size}] s) => (bool d, float[{size}] t) {{ {nodes} }}"
    model = parsed(f"g (float[{size}] x) => (float[{size}] y) {{ y = Loop<{body}>(turns, , x) }}", turns=3)
    checked_runs(device, model, [{"x": normal(0, 3)}])


def test_a_lasting_change_gets_its_own_kernels_though_a_size_is_computed(device):
    nodes = "t = Transpose(x) e = MatMul(t, x) k = ArgMax(scores) y = Slice(e, zero, k)"
    model = parsed(f"g (float[n, 8] x, float[99] scores) => (float[m, 8] y) {{ {nodes} }}", zero=[0])
    program = vkaccel.load(model.SerializeToString(), device=device)
    for n in (2, *[900] * (PATIENCE + 1)):
        program.run({"x": normal(n, n, 8), "scores": -abs(np.arange(99) - 2)})
    assert len(program._state.plans.recent) == 2


def test_a_pool_that_refuses_only_some_sizes_is_loaded(device):
    pool = "AveragePool<kernel_shape = [2], dilations = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>"
    model = parsed(f"g (float[1, 1, n] x) => (float[1, 1, m] y) {{ y = {pool}(x) }}")
    checked_runs(device, model, [{"x": normal(0, 1, 1, 7)}])


def test_a_product_that_a_guard_shows_to_be_one(device):
    nodes = "a = Slice(x, zeros, e) b = Tile(a, e) t = Transpose<perm = [0, 2, 1]>(b) y = Add(b, t)"
    model = parsed(f"g (float[p, q, r] x, int64[3] e) => (float[s, u, u] y) {{ {nodes} }}", zeros=[0, 0, 0])
    checked_runs(device, model, [{"x": normal(0, 9, 9, 1), "e": np.array([3, 1, 3])}])


def test_run_async_plans_off_the_event_loop(device):
    threads = set()
    model = parsed("g (float[n] x) => (float[n] y) { c = Cos(x) s = Sin(c) y = Erf(s) }").SerializeToString()
    program = vkaccel.load(model, device=device, progress=lambda *_: threads.add(threading.current_thread()))
    assert asyncio.run(program.run_async({"x": np.zeros(5)}))["y"].shape == (5,)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    "nodes",
    [
        "y = GroupNormalization<num_groups = 4>(x, scale, scale)",
        "r = Reshape(x, groups) n = Softmax(r) s = Shape(x) t = Reshape(n, s) y = Mul(t, column)",
    ],
)
def test_sizes_that_only_a_chain_of_guards_makes_equal(device, nodes):
    constants = {"scale": normal(0, 8), "column": normal(1, 8, 1, 1), "groups": [0, 4, -1]}
    model = parsed(f"g (float[n, c, h, w] x) => (float[n, c, h, w] y) {{ {nodes} }}", opset=21, **constants)
    checked_runs(device, model, [{"x": normal(2, *shape)} for shape in [(2, 8, 6, 5), (3, 8, 2, 9), (1, 8, 1, 3)]])
