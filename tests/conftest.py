"""Every test runs under the validation layer, and any message from it fails the test."""

import gc
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

os.environ.setdefault("VKACCEL_VALIDATE", "1")
os.environ.setdefault("VKACCEL_CACHE_DIR", str(Path(__file__).parent.parent / ".tools" / "pipeline-cache"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads spin on the cores that lavapipe needs

import pytest
from hypothesis import HealthCheck, settings

import vkaccel
from tests.support import MEMORY_TABLES, unshared_device
from vkaccel.native import memory_types
from vkaccel.native.adapters import adapters
from vkaccel.native.instance import validation_messages

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@cache
def found_devices():
    try:
        return vkaccel.devices(), None
    except vkaccel.DeviceError as error:
        return [], str(error)


def pytest_report_header():
    devices, problem = found_devices()
    return [f"device: {info.name}, {info.driver}, subgroup {info.subgroup_size}" for info in devices] or problem


def pytest_generate_tests(metafunc):
    """tests/hardware runs on every device; other tests use the default one."""
    if "selector" in metafunc.fixturenames and metafunc.definition.path.parent.name == "hardware":
        indices = [info.index for info in found_devices()[0]] or [0]
        metafunc.parametrize("selector", indices, ids=lambda index: f"device{index}", indirect=True, scope="session")


@pytest.fixture(scope="session")
def selector(request):
    devices, problem = found_devices()
    if not devices:
        (pytest.fail if os.environ.get("VKACCEL_REQUIRE_DEVICE", "0") != "0" else pytest.skip)(problem)
    return getattr(request, "param", None)


@pytest.fixture(scope="session")
def device(selector):
    with vkaccel.Device(selector) as opened:
        yield opened


@pytest.fixture
def own_device(selector):
    """For tests that break their device, close it, or count its objects."""
    with unshared_device(selector) as opened:
        yield opened


@pytest.fixture(params=["real", *MEMORY_TABLES])
def any_memory_device(request, selector, monkeypatch):
    """The device as it is, then posing as devices with other kinds of memory."""
    if request.param != "real":
        real_types = memory_types.memory_types

        def posing(context, bits):
            host = memory_types.choose_domains(real_types(context, bits))["host"]
            return [kind._replace(number=host.number) for kind in MEMORY_TABLES[request.param]]

        monkeypatch.setattr(memory_types, "memory_types", posing)
    if request.param == "discrete":  # it has a copy engine, for which the compute queue stands in if need be
        found = [replace(a, upload_family=a.upload_family or a.queue_family) for a in adapters()]
        monkeypatch.setattr("vkaccel.runtime.device.adapters", lambda: found)
        monkeypatch.setattr("vkaccel.runtime.recorder.OVERLAPPED_BYTES", 1000)
    with unshared_device(selector) as opened:
        yield opened


@pytest.fixture(params=["cpu", "gpu"])
def limits(request, device):
    """The device's limits, with each class of kernels forced in turn."""
    return replace(device.limits, kernel_class=request.param)


@pytest.fixture(autouse=True)
def silent_validation_layer():
    yield
    gc.collect(0)
    messages = list(validation_messages)
    validation_messages.clear()
    assert not messages
