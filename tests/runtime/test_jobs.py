import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import vkaccel
from tests.support import copy, identity_graph, matmul_graph, normal, unshared_device
from vkaccel.lowering import lower
from vkaccel.lowering.memory import lay_out
from vkaccel.native.api import vk
from vkaccel.runtime.slot import RING_SLOTS


def chain_graph(length):
    builder = vkaccel.GraphBuilder()
    x = builder.input("x", (1000,))
    for _ in range(length - 1):
        x = copy(builder, x)
    return builder.build(copy(builder, x, name="y"))


def live_objects(device):
    gc.collect()
    return +device._open_state().context.live_objects


def counted(monkeypatch, function):
    calls, real = [], getattr(vk, function)
    monkeypatch.setattr(vk, function, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, every job seems to be running still."""
    opened, poll, block = threading.Event(), vk.vkGetFenceStatus, vk.vkWaitForFences
    monkeypatch.setattr(vk, "vkGetFenceStatus", lambda *a: poll(*a) if opened.is_set() else vk.VK_NOT_READY)
    monkeypatch.setattr(vk, "vkWaitForFences", lambda *a: block(*a) if opened.wait(a[-1] / 1e9) else vk.VK_TIMEOUT)
    yield opened
    opened.set()


def test_a_timeout_leaves_the_job_running(own_device, gate):
    threads = threading.active_count()
    job = vkaccel.load(identity_graph(3), device=own_device).submit({"x": [1, 2, 3]})
    assert not job.done()
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError):
            job.result(timeout)
    with pytest.raises(vkaccel.InputError, match="number of seconds"):
        job.result(float("nan"))
    assert threading.active_count() == threads
    gate.set()
    assert job.result()["y"].tolist() == job.result(0)["y"].tolist() == [1, 2, 3]
    assert job.done()


def test_submit_waits_only_when_the_ring_is_full(own_device, gate):
    program = vkaccel.load(identity_graph(1), device=own_device)
    jobs = [program.submit({"x": [number]}) for number in range(RING_SLOTS)]
    with ThreadPoolExecutor() as pool:
        extra = pool.submit(program.submit, {"x": [RING_SLOTS]})
        with pytest.raises(TimeoutError):
            extra.result(0.1)
        gate.set()
        jobs.append(extra.result())
    assert [job.result()["y"][0] for job in jobs] == list(range(RING_SLOTS + 1))


def test_await_lets_other_tasks_run(own_device, gate):
    program = vkaccel.load(identity_graph(1), device=own_device)

    async def open_later():
        await asyncio.sleep(0.02)
        gate.set()

    async def both():
        return await asyncio.gather(program.submit({"x": [1]}), program.submit({"x": [2]}), open_later())

    first, second, _ = asyncio.run(both())
    assert (first["y"][0], second["y"][0]) == (1, 2)


def test_run_async_does_not_block_on_a_ring_that_others_have_filled(own_device, gate):
    program = vkaccel.load(identity_graph(1), device=own_device)

    async def main():
        for _ in range(RING_SLOTS):
            program.submit({"x": [0]})
        asyncio.get_running_loop().call_later(0.02, gate.set)  # which a blocked loop would never get to
        return await program.run_async({"x": [7]})

    assert asyncio.run(main())["y"] == 7


def place_of(tensor):
    return id(tensor._open_state().block), tensor._open_state().offset


def test_a_job_keeps_its_buffers_when_all_else_is_closed(own_device, gate):
    a, b = normal(0, 1, 200, 200), normal(1, 1, 200, 200)
    program = vkaccel.load(matmul_graph(1, 200, 200, 200), device=own_device, constants={"b": b})
    with program, own_device.tensor(a) as tensor:
        place = place_of(tensor)
        job = program.submit({"a": tensor})
    gc.collect()
    usurpers = [own_device.tensor(np.full_like(a, np.nan)) for _ in range(4)]
    assert place not in [place_of(usurper) for usurper in usurpers]
    gate.set()
    own_device.close()
    np.testing.assert_allclose(job.result()["y"], a @ b, atol=1e-3)


def test_threads_share_a_device_and_a_program_of_many_submits(device):
    plan = lower(chain_graph(6), replace(device.limits, max_submit_work=200_000))
    assert len(lay_out(plan).stages[0]) == 6
    shared = vkaccel.Program(device, plan)

    def work(thread):
        own = vkaccel.load(chain_graph(2), device=device)
        for step in range(25):
            x, target = normal([thread, step], 1000), device.empty(1000, np.float32)
            shared.submit({"x": device.tensor(own.run({"x": x})["y"])}, out={"y": target})
            assert np.array_equal(shared.run({"x": target})["y"], x)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_warm_runs_record_nothing_and_new_tensors_record_little(device, monkeypatch):
    dispatches = counted(monkeypatch, "vkCmdDispatch")
    program, x = vkaccel.load(chain_graph(50), device=device), normal(0, 1000)
    program.run({"x": x})
    tensor, recordings = device.tensor(x), counted(monkeypatch, "vkBeginCommandBuffer")
    program.run({"x": x})
    assert not recordings
    dispatches.clear()
    for _ in range(3):
        assert np.array_equal(program.run({"x": tensor})["y"], x)
    assert len(dispatches) == 2  # those that read the input and write the output


def test_recordings_are_bounded(own_device):
    program = vkaccel.load(identity_graph(1), device=own_device)
    tensors = [own_device.tensor([float(number)]) for number in range(32)]
    counts = []
    for number, tensor in enumerate(tensors):
        assert program.run({"x": tensor})["y"][0] == number
        counts.append(own_device._open_state().context.live_objects.total())
    assert counts[-1] == counts[2]


def test_closing_releases_every_native_object(own_device):
    def use():
        with vkaccel.load(matmul_graph(1, 9, 9, 20), device=own_device) as program:
            with own_device.tensor(normal(0, 1, 9, 9)) as a:
                program.run({"a": a, "b": normal(1, 1, 9, 20)})
            return live_objects(own_device), program

    during, program = use()
    after = live_objects(own_device)
    assert during["Pipeline"] == 1
    assert set(after) <= {"Buffer", "DeviceMemory", "Fence", "PipelineCache"}  # spare blocks and fences stay
    use()
    assert live_objects(own_device) == after

    counts, kept = own_device._open_state().context.live_objects, use()
    tensor = own_device.empty(3, np.float32)
    own_device.close()
    assert kept and +counts == {}
    for call in (tensor.numpy, program.run, lambda: own_device.empty(1, np.float32)):
        with pytest.raises(vkaccel.InputError, match="is closed"):
            call()


def test_a_dropped_device_with_a_job_in_flight_is_destroyed_in_order(selector, monkeypatch):
    gc.collect()
    destroyed = counted(monkeypatch, "vkDestroyDevice")
    program = vkaccel.load(matmul_graph(1, 300, 300, 300), device=unshared_device(selector))
    program.submit({"a": normal(0, 1, 300, 300), "b": normal(1, 1, 300, 300)})
    del program
    for _ in range(3):
        gc.collect()
    assert len(destroyed) == 1


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_device_loss_is_sticky(own_device, monkeypatch, function):
    program, tensor = vkaccel.load(identity_graph(1), device=own_device), own_device.tensor([1.0])
    earlier = program.submit({"x": [1]})
    with monkeypatch.context() as patch:
        patch.setattr(vk, function, lambda *_: vk.VK_ERROR_DEVICE_LOST)
        with pytest.raises(vkaccel.DeviceLostError, match="open a new Device"):
            program.run({"x": [1]})
    for call in (
        earlier.result,
        earlier.done,
        tensor.numpy,
        lambda: program.run({"x": [1]}),
        lambda: own_device.empty(1, np.float32),
        lambda: vkaccel.load(identity_graph(1), device=own_device),
    ):
        with pytest.raises(vkaccel.DeviceLostError):
            call()
    assert vkaccel.load(identity_graph(1), device=vkaccel.Device()).run({"x": [5]})["y"][0] == 5


def test_running_out_of_memory_leaves_the_device_usable(own_device, monkeypatch):
    x = np.ones(2 * 10**7, np.float32)
    program = vkaccel.load(identity_graph(x.size), device=own_device)
    before = live_objects(own_device)
    with monkeypatch.context() as patch:
        patch.setattr(vk, "vkAllocateMemory", lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        with pytest.raises(vkaccel.OutOfMemoryError, match="close Tensors"):
            program.run({"x": x})
    assert live_objects(own_device) == before
    assert program.run({"x": x})["y"][-1] == 1


def test_a_dropped_job_pins_no_memory(own_device):
    program, size = vkaccel.load(identity_graph(2 * 10**7), device=own_device), 2 * 10**7
    blocks = live_objects(own_device)["DeviceMemory"]
    gc.disable()
    try:
        for _ in range(3):
            x, y = own_device.empty(size, np.float32), own_device.empty(size, np.float32)
            program.submit({"x": x}, out={"y": y})
            own_device._open_state().queue.drain()
            del x, y
        assert own_device._open_state().context.live_objects["DeviceMemory"] == blocks
    finally:
        gc.enable()


def test_a_tensor_of_one_device_serves_a_program_of_another_on_the_same_gpu(selector):
    program = vkaccel.load(identity_graph(1), device=selector)
    assert program.run({"x": vkaccel.Device(program.device.info).tensor([3.0])})["y"] == 3


def test_a_timeout_holds_while_another_thread_waits_for_a_slot(own_device, gate):
    program = vkaccel.load(identity_graph(1), device=own_device)
    jobs = [program.submit({"x": [0]}) for _ in range(RING_SLOTS)]

    async def main():
        asyncio.get_running_loop().call_later(0.02, gate.set)  # which a blocked loop would never get to
        return await program.run_async({"x": [7]})

    with ThreadPoolExecutor() as pool:
        waiting = [
            pool.submit(call) for call in (partial(program.run, {"x": [1]}), own_device._open_state().queue.drain)
        ]
        assert not wait(waiting, 0.05).done
        for call in (partial(program.run, {"x": [2]}), jobs[0].result):
            assert isinstance(pool.submit(call, timeout=0.01).exception(30), TimeoutError)
        assert pool.submit(asyncio.run, main()).result(30)["y"] == 7


def test_large_copies_stop_at_the_deadline_and_go_on_later(any_memory_device, monkeypatch):
    monkeypatch.setattr("vkaccel.runtime.ports.PIECE_BYTES", 400)
    program, x = vkaccel.load(identity_graph(2, 500), device=any_memory_device), normal(0, 2, 500)
    with pytest.raises(TimeoutError):
        program.run({"x": x}, timeout=0)
    job = program.submit({"x": x})
    any_memory_device._open_state().queue.drain()
    for _ in range(9):
        with pytest.raises(TimeoutError):
            job.result(0)
    assert np.array_equal(job.result(0)["y"], x)
    assert np.array_equal(asyncio.run(program.run_async({"x": x}))["y"], x)
