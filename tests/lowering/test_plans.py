"""Lowering for devices that are not here."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import vkaccel
from tests.lowering.devices import assert_within
from tests.support import copy, identity_graph, matmul_graph
from vkaccel.lowering import lower
from vkaccel.lowering.memory import lay_out
from vkaccel.passes import prepare
from vkaccel.plan.limits import ROUND_TO_EVEN, DeviceLimits

sizes = st.floats(0, 22).map(lambda power: int(2**power))
devices = st.builds(
    DeviceLimits,
    kernel_class=st.sampled_from(["cpu", "gpu"]),
    subgroup_size=st.sampled_from([4, 8, 16, 32, 64, 128]),
    max_invocations=st.sampled_from([128, 256, 1024]),
    max_shared_bytes=st.sampled_from([16384, 32768]),
    max_texels=st.sampled_from([2**20, 2**27]),
    offset_alignment=st.sampled_from([16, 256]),
)


@given(st.tuples(sizes, sizes, sizes, sizes), devices, st.booleans())
def test_every_plan_respects_every_limit(shape, limits, strict):
    while max(np.prod([shape[0], *pair], dtype=float) for pair in itertools.combinations(shape[1:], 2)) > 2**27:
        shape = tuple(max(1, size // 3) for size in shape)
    assume(np.prod(shape, dtype=float) < 2**39)
    assert_within(lower(matmul_graph(*shape), limits, strict), limits)


@pytest.mark.parametrize(
    ("shape", "kernel_class", "module"),
    [
        ((1, 512, 512, 512), "gpu", "matmul_tiles.ieee"),
        ((1, 256, 512, 512), "cpu", "matmul_lanes.texels.ieee"),
        ((1, 1, 4096, 4096), "gpu", "matmul_thin.ieee"),
        ((1, 4096, 4096, 1), "cpu", "matmul_thin.texels.ieee"),
    ],
)
def test_kernel_choice_and_specialization(shape, kernel_class, module):
    kernel = lower(matmul_graph(*shape), DeviceLimits(kernel_class=kernel_class, max_texels=2**27)).dispatches[0].kernel
    assert kernel.module.name == module
    assert tuple(dict(kernel.constants)[name] for name in ("BATCH", "M", "K", "N")) == shape


def test_a_long_product_is_cut_into_submits_that_share_one_pipeline():
    plan = lower(matmul_graph(1, 4096, 4096, 4096), DeviceLimits())
    assert 7 <= len(lay_out(plan).stages[0]) <= 16
    assert len({dispatch.kernel for dispatch in plan.dispatches}) == 1


def test_strict_never_splits_k_into_slices_and_names_a_missing_feature():
    graph = matmul_graph(1, 4, 100_000, 4)
    assert dict(lower(graph, DeviceLimits()).dispatches[0].kernel.constants)["SLICED"]
    assert not any(dict(d.kernel.constants)["SLICED"] for d in lower(graph, DeviceLimits(), strict=True).dispatches)
    with pytest.raises(vkaccel.UnsupportedError, match=f"MATMUL 'y': the device lacks {ROUND_TO_EVEN}"):
        lower(graph, DeviceLimits(features=DeviceLimits.features - {ROUND_TO_EVEN}), strict=True)


def test_a_tensor_past_the_largest_allocation_is_refused():
    with pytest.raises(vkaccel.UnsupportedError, match=r"'x'.*allocates at most 1,000"):
        lower(identity_graph(1000), DeviceLimits(max_allocation=1000))


def test_shared_weights_are_packed_once():
    builder = vkaccel.GraphBuilder()
    weights, x = builder.constant(np.ones((1, 64, 64))), builder.input("x", (1, 64, 64))
    plan = lower(prepare(builder.build(builder.matmul(builder.matmul(x, weights), weights))), DeviceLimits())
    assert [sum(piece.size for piece in make()) for make in plan.constants.values()] == [64 * 64]


def copies(lengths, sources):
    builder = vkaccel.GraphBuilder()
    tensors = [builder.input(f"x{number}", (length,)) for number, length in enumerate(lengths)]
    for source in sources:
        tensors.append(copy(builder, tensors[source % len(tensors)]))
    return builder.build(*(copy(builder, tensor) for tensor in tensors[::3]))


@given(
    st.lists(st.integers(1, 2000), min_size=1, max_size=5),
    st.lists(st.integers(0, 99), max_size=40),
    st.integers(8100, 30_000),
)
def test_the_arena_never_overlaps_live_tensors_and_barriers_order_every_conflict(lengths, sources, max_allocation):
    plan = lower(copies(lengths, sources), DeviceLimits(max_allocation=max_allocation))
    arena = lay_out(plan).arena
    assert all(size <= max_allocation for size in arena.pool_sizes)
    owner = [np.full(size, None) for size in arena.pool_sizes]  # of each byte
    since_barrier = [np.zeros(size, int) for size in arena.pool_sizes]  # 1 if read, 2 if written
    for dispatch, after_barrier in itertools.chain(*lay_out(plan).stages[0]):
        if after_barrier:
            since_barrier = [np.zeros_like(marks) for marks in since_barrier]
        for window in dispatch.windows.values():
            if window.storage in arena.places:
                pool, offset = arena.places[window.storage]
                span = slice(offset, offset + window.storage.spec.nbytes)
                assert span.stop <= arena.pool_sizes[pool] and offset % 256 == 0
                assert since_barrier[pool][span].max() <= (0 if window.written else 1)
                since_barrier[pool][span] = 1 + window.written
                if window.written:
                    owner[pool][span] = window.storage
                assert (owner[pool][span] == window.storage).all()


def test_a_chain_reuses_two_tensors_of_memory_and_independent_work_has_no_barrier():
    builder = vkaccel.GraphBuilder()
    x = first = builder.input("x", (1000,))
    for _ in range(50):
        x = copy(builder, x)
    assert sum(lay_out(lower(builder.build(x), DeviceLimits())).arena.pool_sizes) < 2.1 * 4096
    side_by_side = prepare(builder.build(copy(builder, first), copy(builder, first)))
    assert [step.after_barrier for step in lay_out(lower(side_by_side, DeviceLimits())).stages[0][0]] == [False, False]


def test_a_budget_that_nothing_fits_is_named():
    with pytest.raises(vkaccel.UnsupportedError, match="limit on buffer range"):
        lower(matmul_graph(1, 9, 9, 9), replace(DeviceLimits(), max_buffer_range=16))
