from dataclasses import replace

import numpy as np
import pytest

import vkaccel
from tests.support import TIGHT_BUDGETS, check_matmul, matmul_graph, normal, run_guarded
from vkaccel.diagnostics.oracles import ascending_sum, matmul_error
from vkaccel.lowering import lower
from vkaccel.lowering.targets import matmul as matmul_tiling
from vkaccel.plan.limits import SHUFFLE


def odd_shape(seed):
    random = np.random.default_rng(seed)
    return (int(random.integers(1, 4)), *(int(size) | 1 for size in np.exp(random.uniform(0, 5.5, 3))))


@pytest.mark.parametrize("seed", range(12))
def test_random_odd_shapes(device, limits, seed):
    check_matmul(device, limits, odd_shape(seed), frozen=seed % 2 == 1, strict=seed % 3 == 2)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (1, 1, 77, 1), (3, 1, 45, 130), (2, 130, 45, 1), (2, 37, 1, 41), (1, 1, 1, 99), (1, 99, 1, 1)],
    ids=str,
)
def test_sizes_of_one(device, limits, shape):
    check_matmul(device, limits, shape)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(2, 64, 64, 128), (1, 40, 12, 36), (2, 513, 19, 131), (1, 2, 256, 1030)], ids=str)
def test_aligned_and_packed_operands(device, limits, shape, frozen):
    check_matmul(device, limits, shape, frozen=frozen)


@pytest.mark.parametrize("tile", matmul_tiling._TILE_SHAPES, ids=str)
def test_every_gpu_tile(device, tile, monkeypatch):
    monkeypatch.setattr(matmul_tiling, "_TILE_SHAPES", [tile])
    if tile[0] * tile[1] > device.limits.max_invocations:
        pytest.skip("the device has no workgroups this large")
    check_matmul(device, replace(device.limits, kernel_class="gpu"), (1, 141, 37, 150))


def test_cpu_class_without_shuffles(device):
    check_matmul(device, replace(device.limits, kernel_class="cpu", features=frozenset()), (2, 19, 33, 70))


def test_cpu_class_with_half_a_subgroup(device):
    if SHUFFLE not in device.limits.features:
        pytest.skip("the device has no subgroup shuffles")
    lanes = max(1, min(device.limits.subgroup_size, 16) // 2)
    check_matmul(device, replace(device.limits, kernel_class="cpu", subgroup_size=lanes), (2, 19, 33, 70))


@pytest.mark.large
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(70_000, 3, 5, 2), (70_000, 9, 2, 17), (1, 8, 1_100_000, 8), (1, 9, 1_100_000, 17), (1, 1, 1_100_001, 1)],
    ids=str,
)
def test_past_the_workgroup_and_loop_limits(device, limits, shape, strict):
    check_matmul(device, limits, shape, strict=strict)


@pytest.mark.parametrize("batch", [65_535, 65_536])
def test_both_sides_of_the_workgroup_limit(device, limits, batch):
    plan = check_matmul(
        device, replace(limits, max_workgroups=(65_535,) * 3, max_submit_work=10**12), (batch, 9, 1, 17)
    )
    assert len(plan.dispatches) == (1 if batch == 65_535 else 2)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "frozen"),
    [
        ((1, 12_800, 4096, 8), False),
        ((1, 9, 4096, 12_800), False),
        ((1, 1, 4096, 12_800), True),
        ((1, 12_800, 2, 4096), False),
    ],
    ids=["lhs", "rhs", "weights", "result"],
)
def test_a_tensor_of_200_mib(device, limits, shape, frozen):
    check_matmul(device, limits, shape, frozen=frozen)


@pytest.mark.parametrize("budget", TIGHT_BUDGETS)
@pytest.mark.parametrize(
    ("shape", "frozen", "strict"),
    [((3, 133, 67, 135), False, False), ((2, 40, 128, 200), True, True), ((2, 5, 4201, 3), False, False)],
    ids=["odd", "strict", "thin"],
)
@pytest.mark.slow
def test_work_split_by_made_up_budgets(device, limits, budget, shape, frozen, strict):
    tight = replace(limits, **TIGHT_BUDGETS[budget])
    plan = check_matmul(device, tight, shape, frozen=frozen, strict=strict)
    assert len(plan.dispatches) > 1


@pytest.mark.parametrize("shape", [(1, 2, 3, 3000), (1, 40, 3001, 1), (1, 20, 2001, 20)], ids=str)
@pytest.mark.slow
def test_a_single_row_longer_than_the_buffer_range(device, limits, shape):
    check_matmul(device, replace(limits, **TIGHT_BUDGETS["range"]), shape)


@pytest.mark.parametrize("shape", [(1, 131, 21, 133), (1, 35, 21, 37), (1, 5, 21, 1), (1, 3, 21, 6)], ids=str)
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(device, limits, shape):
    _, m, k, n = shape
    a, b = np.abs(normal(1, 1, m, k)), np.abs(normal(2, 1, k, n))
    a[0, 1, 0], a[0, 2, -1], b[0, -1, 1:2], b[0, 0, 4:5] = np.nan, np.inf, np.inf, np.nan
    result = run_guarded(device, lower(matmul_graph(*shape), limits), {"a": a, "b": b})["y"]
    np.testing.assert_allclose(result, ascending_sum(a, b), rtol=1e-5)


def test_strict_sums_start_from_positive_zero_and_do_not_fuse(device, limits):
    near_one = np.float32(1 + 2**-12)
    a = np.array([[[-0.0, -0.0], [-(near_one * near_one), near_one]]], np.float32)
    b = np.array([[[1], [near_one]]], np.float32)
    result = run_guarded(device, lower(matmul_graph(1, 2, 2, 1), limits, strict=True), {"a": a, "b": b})["y"]
    assert result.tobytes() == bytes(8)  # a fused multiply-add would leave 2**-24 in the second


@pytest.mark.parametrize("k", [7, 1000, 1_100_000])
def test_the_oracle_catches_a_dropped_term_and_narrowed_operands(k):
    a, b = normal(1, 1, 8, k), normal(2, 1, k, 8)
    assert matmul_error(ascending_sum(a, b), a, b) < 1
    assert matmul_error(ascending_sum(a[:, :, :-1], b[:, :-1]), a, b) > 1
    assert matmul_error(ascending_sum(a.astype(np.float16).astype(np.float32), b), a, b) > 1
    assert matmul_error(np.full((1, 8, 8), np.nan), a, b) > 1


def test_int8_sums_are_exact_at_the_extremes(device, limits):
    a, b = np.full((1, 16, 2051), -128, np.int8), np.full((1, 2051, 32), 127, np.int8)
    a[0, ::2, ::3] = -127
    builder = vkaccel.GraphBuilder()
    graph = builder.build(builder.matmul(builder.input("a", a.shape, np.int8), b, 127, -128, name="y"))
    result = run_guarded(device, lower(graph, limits), {"a": a})["y"]
    assert np.array_equal(result, (a.astype(int) - 127) @ (b.astype(int) + 128))
