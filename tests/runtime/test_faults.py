"""A failure at each Vulkan call that can fail, on a device that takes every path: staging, flushes, a copy engine."""

import gc
import re
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest

import vkaccel
from tests.support import MEMORY_TABLES, ROOT, identity_graph, unshared_device
from vkaccel.diagnostics.profile import profile
from vkaccel.lowering import lower
from vkaccel.native import memory_types
from vkaccel.native.adapters import adapters
from vkaccel.native.api import vk

X = np.arange(5000, dtype=np.float32)
# What a device keeps for reuse until it is closed.
SPARES = {"Buffer", "DeviceMemory", "Fence", "Semaphore"}
# An allocation is tried again at its exact size, and the cache is disposable.
ABSORBED = {"vkCreateBuffer", "vkAllocateMemory", "vkBindBufferMemory", "vkMapMemory", "vkGetPipelineCacheData"}


def fallible():
    """The functions that the source names, or makes through Context.create, and that return a VkResult."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "vkaccel" / "native").glob("*.py"))
    kinds = re.findall(r'context\.create\(\s*\w+,\s*"(\w+)"', source)
    names = {*re.findall(r"vk\.(vk\w+)", source), *(f"vkCreate{kind}" for kind in kinds)} - {"vkName"}
    return {name for name in names if vk.ffi.typeof(getattr(vk, name)).result is vk.ffi.typeof("VkResult")}


@pytest.fixture
def open_device(selector, monkeypatch):
    real_types = memory_types.memory_types
    found = [replace(adapter, upload_family=adapter.upload_family or adapter.queue_family) for adapter in adapters()]

    def posing(context, bits):
        host = memory_types.choose_domains(real_types(context, bits))["host"]
        return [kind._replace(number=host.number, coherent=False) for kind in MEMORY_TABLES["discrete"]]

    monkeypatch.setattr(memory_types, "memory_types", posing)
    monkeypatch.setattr("vkaccel.runtime.device.adapters", lambda: adapters() and found)
    monkeypatch.setattr("vkaccel.runtime.recorder.OVERLAPPED_BYTES", 1)
    monkeypatch.setattr("vkaccel.native.queue.SPIN_SECONDS", 0)
    gc.freeze()  # or each collection would go through all that other tests have loaded
    yield lambda: unshared_device(selector)
    gc.unfreeze()


def use(device):
    plan = lower(identity_graph(X.size), replace(device.limits, max_submit_work=500_000))
    program, tensor = vkaccel.Program(device, plan), device.tensor(X)
    jobs = [program.submit({"x": x}) for x in (X, tensor)]
    assert all(np.array_equal(y, X) for y in (*(job.result()["y"] for job in jobs), tensor.numpy()))
    profile(device, plan, {"x": X}, 0)
    program.submit({"x": X})  # this job is dropped


@contextmanager
def failing(names, doomed=None, result=0):
    """Counts the calls of each function, and fails the one that `doomed` gives by its name and number."""
    counts = Counter()

    def spy(name, real):
        def call(*arguments):
            counts[name] += 1
            if name in ("vkGetFenceStatus", "vkWaitForFences") and (name, counts[name]) == doomed:
                # The validation layer knows the truth, so work on a device that is said to be lost must have ended.
                vk.vkDeviceWaitIdle(arguments[0])
            return result if (name, counts[name]) == doomed else real(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        # Work seems to end only when it is waited for, so the calls that are made do not depend on timing.
        wait = vk.vkWaitForFences
        patch.setattr(vk, "vkGetFenceStatus", lambda *_: vk.VK_NOT_READY)
        patch.setattr(vk, "vkWaitForFences", lambda *arguments: wait(*arguments[:-1], 2**63))
        for name in names:
            patch.setattr(vk, name, spy(name, getattr(vk, name)))
        yield counts


@pytest.mark.parametrize("result", ["VK_ERROR_OUT_OF_DEVICE_MEMORY", "VK_ERROR_DEVICE_LOST"])
def test_every_call_can_fail(open_device, result):
    with failing(fallible()) as totals:
        use(device := open_device())
    device.close()
    # The instance is made once for the process, and the last is called only after another has failed.
    once = {"vkCreateInstance", "vkEnumerateInstanceExtensionProperties", "vkDeviceWaitIdle"}
    assert fallible() - totals.keys() <= once | (set() if device.info.kind == "cpu" else {"vkCreateBufferView"})

    assert len(totals) > 20
    for name, total in totals.items():
        for nth in sorted({1, min(2, total), (total + 1) // 2, total} | set(range(1, 12) if "Submit" in name else ())):
            device = error = None
            try:
                with failing({name}, (name, nth), getattr(vk, result)):
                    use(device := open_device())
            except vkaccel.DeviceError as raised:
                error = type(raised)
            assert error or name in ABSORBED, f"call {nth} of {name} failed unnoticed"
            if device is None:
                continue
            counts = device._open_state().context.live_objects
            if error is vkaccel.OutOfMemoryError:
                use(device)
                device._open_state().queue.drain()
                gc.collect()
                assert (+counts).keys() <= SPARES | {"PipelineCache"}, f"call {nth} of {name}"
            elif error is not None:
                assert error is vkaccel.DeviceLostError
                with pytest.raises(vkaccel.DeviceLostError):
                    use(device)
            device.close()
            gc.collect()
            assert not +counts, f"call {nth} of {name}"
    with open_device() as device:
        use(device)


def test_ctrl_c_leaves_the_job_its_buffers(own_device, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    program, out = vkaccel.load(identity_graph(X.size), device=own_device), own_device.tensor(0 * X)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(vk, "vkGetFenceStatus", lambda *_: vk.VK_NOT_READY)
        patch.setattr(vk, "vkWaitForFences", interrupt)
        program.submit({"x": X}, out={"y": out}).result()
    program.close()
    gc.collect()
    assert own_device._open_state().context.live_objects["Pipeline"] == 1
    assert np.array_equal(out.numpy(), X)
