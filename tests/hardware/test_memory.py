"""Tensors and jobs on the device's own memory, and on made-up kinds that take the staging and flushing paths."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import vkaccel
from tests.support import identity_graph, matmul_graph, normal
from vkaccel.diagnostics.oracles import matmul_error
from vkaccel.graph import dtypes
from vkaccel.native import transfer
from vkaccel.runtime import ports


@pytest.fixture
def device(any_memory_device, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 1000)
    return any_memory_device


def test_every_dtype_and_shape_comes_back_from_every_domain(device):
    for memory in device.memory_domains:
        for dtype in dtypes.ALL:
            for shape in [(), (0, 3), (7, 331)]:
                array = np.asarray(np.random.default_rng(0).integers(0, 8, shape)).astype(dtype)
                tensor = device.tensor(array.T, memory)
                assert (tensor.shape, tensor.dtype) == (array.T.shape, dtype)
                assert tensor.numpy().dtype == dtype
                assert np.array_equal(np.asarray(tensor), array.T)


INDICES = [
    2,
    -1,
    (1, 2),
    (1, 2, 3),
    slice(1, None, 2),
    slice(0, 0),
    (slice(None), 3),
    (slice(None, None, -1), slice(1, 3)),
    [4, 0, 4],
    (np.array([0, 4, 4]), np.array([3, 1, 1])),
    (np.array([[0], [2]]), np.array([1, 3])),
    (np.array([0, 1]), slice(None), np.array([5, 6])),
    np.array([True, False, True, True, False]),
    np.arange(20).reshape(5, 4) % 3 == 0,
    (..., 1),
    (None, 1),
    (),
]


def test_partial_writes_do_what_numpy_does(device):
    expected = normal(0, 5, 4, 90)
    tensor = device.tensor(expected)
    for seed, index in enumerate(INDICES):
        for values in (normal(seed, *expected[index].shape), seed):
            expected[index] = values
            tensor.write(values, at=index)
            assert np.array_equal(tensor.numpy(), expected), index


@pytest.mark.parametrize(
    ("index", "values"), [(5, 0), ([0, -6], 0), ((0, 0, 0), 0), (1.5, 0), ("a", 0), (0, [1, 2]), (0, 1e300)], ids=str
)
def test_a_bad_partial_write_changes_nothing(device, index, values):
    tensor = device.tensor(normal(0, 5, 4))
    with pytest.raises(vkaccel.InputError):
        tensor.write(values, at=index)
    assert np.array_equal(tensor.numpy(), normal(0, 5, 4))


@pytest.mark.parametrize("piece_bytes", [100, 2**20])
def test_arrays_and_constants_through_a_full_ring(device, piece_bytes, monkeypatch):
    monkeypatch.setattr(ports, "PIECE_BYTES", piece_bytes)
    b = normal(0, 1, 33, 45)
    program = vkaccel.load(matmul_graph(1, 21, 33, 45), device=device, constants={"b": b})
    jobs = [program.submit({"a": normal(seed, 1, 21, 33)}) for seed in range(11)]
    for seed, job in reversed(list(enumerate(jobs))):
        assert matmul_error(job.result()["y"], normal(seed, 1, 21, 33), b) < 1


def test_large_inputs_go_up_on_a_copy_engine_where_there_is_one(device):
    program, context = vkaccel.load(identity_graph(200_000), device=device), device._open_state().context
    jobs = [program.submit({"x": normal(seed, 200_000)}) for seed in range(9)]
    assert all(np.array_equal(job.result()["y"], normal(seed, 200_000)) for seed, job in enumerate(jobs))
    mapped = device._open_state().allocator.domains["device"].visible
    assert (context.live_objects["Semaphore"] > 0) == (context.adapter.upload_family is not None and not mapped)


def test_jobs_feed_each_other_through_tensors_without_waiting(device):
    program, x = vkaccel.load(identity_graph(100_000), device=device), normal(0, 100_000)
    chain = [device.tensor(x), *(device.tensor(np.zeros_like(x), memory) for memory in device.memory_domains * 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "STAGING_BYTES", 2**20)
        for source, target in itertools.pairwise(chain):
            program.submit({"x": source}, out={"y": target})
        chain[0].write(np.ones_like(x))  # waits for the job that reads it
        assert np.array_equal(chain[-1].numpy(), x)


def test_dlpack_shares_host_visible_memory_and_keeps_it_alive(device):
    tensor = device.tensor(normal(0, 3, 4), "host")
    if not tensor._open_state().kind.coherent:
        with pytest.raises(BufferError, match="not coherent"):
            np.from_dlpack(tensor)
        return
    view = np.from_dlpack(tensor)
    vkaccel.load(identity_graph(3, 4), device=device).submit({"x": normal(1, 3, 4)}, out={"y": tensor}).result()
    assert np.array_equal(view, normal(1, 3, 4))
    tensor.write(normal(0, 3, 4))
    tensor.write(7, at=1)
    device.close()
    assert np.array_equal(view, np.where([[0], [1], [0]], 7, normal(0, 3, 4)))


def test_dlpack_refuses_what_it_cannot_share(device):
    with pytest.raises(BufferError, match="bfloat16"):
        device.empty(3, ml_dtypes.bfloat16, "host").__dlpack__()
    tensor = device.empty(3, np.float32)
    if not tensor._open_state().kind.visible:
        with pytest.raises(BufferError, match="not visible"):
            tensor.__dlpack__()
