import itertools
import uuid
from dataclasses import replace

import pytest

import vkaccel
from vkaccel.native import instance
from vkaccel.native.adapters import Adapter, adapters, ranked, select
from vkaccel.native.api import text, vk
from vkaccel.native.context import PORTABILITY_SUBSET, Context
from vkaccel.plan.limits import DeviceLimits


def adapter(name, kind, gib):
    info = vkaccel.DeviceInfo(0, name, kind, str(uuid.uuid5(uuid.NAMESPACE_OID, name)), "", "1.3", gib * 2**30, 32)
    return Adapter(None, info, DeviceLimits(), frozenset(), 0, "", 1e-9, 64)


BEST_FIRST = [
    adapter("GeForce RTX 4090", "discrete", 24),
    adapter("Radeon RX 7600", "discrete", 8),
    adapter("Intel Iris Xe", "integrated", 32),
    adapter("Virtio-GPU Venus", "virtual", 64),
    adapter("llvmpipe", "cpu", 128),
]


def test_ranking_ignores_the_order_of_enumeration():
    for order in itertools.permutations(BEST_FIRST):
        assert [(a.info.index, a.info.name) for a in ranked(order)] == list(enumerate(a.info.name for a in BEST_FIRST))


def test_selectors():
    found = ranked(BEST_FIRST)
    identifier = found[3].info.uuid
    for selector, index in [
        (2, 2),
        ("2", 2),
        ("radeon", 1),
        ("4090", 0),
        (uuid.UUID(identifier), 3),
        (identifier.upper(), 3),
    ]:
        assert select(found, selector).info.index == index
    for selector in (5, "7", -1, 4090, "Apple"):
        with pytest.raises(vkaccel.NoDeviceError, match="choose from 0: GeForce"):
            select(found, selector)
    with pytest.raises(vkaccel.InputError):
        select(found, 1.5)


def test_the_environment_names_the_default(selector, monkeypatch):
    last = vkaccel.devices()[-1]
    monkeypatch.setenv("VKACCEL_DEVICE", last.name)
    assert vkaccel.Device().info.name == last.name
    monkeypatch.setenv("VKACCEL_DEVICE", "no such device")
    with pytest.raises(vkaccel.NoDeviceError, match="no such device"):
        vkaccel.Device()


def requested_extensions(info):
    return [text(info.ppEnabledExtensionNames[index]) for index in range(info.enabledExtensionCount)]


@pytest.mark.parametrize("offered", [False, True])
def test_portability_enumeration_is_enabled_only_where_offered(selector, monkeypatch, offered):
    seen = []

    def create(info, *_):
        seen.append((instance.PORTABILITY_ENUMERATION in requested_extensions(info), info.flags))
        return vk.VK_ERROR_INCOMPATIBLE_DRIVER

    monkeypatch.setattr(
        instance, "offered_extensions", lambda: {instance.PORTABILITY_ENUMERATION} if offered else set()
    )
    monkeypatch.setattr(vk, "vkCreateInstance", create)
    with pytest.raises(vkaccel.NoDeviceError):
        instance._instance.__wrapped__()
    assert seen == [(offered, int(offered))]


@pytest.mark.parametrize("offered", [False, True])
def test_the_portability_subset_is_enabled_only_where_offered(selector, monkeypatch, offered):
    seen = []
    monkeypatch.setattr(
        vk,
        "vkCreateDevice",
        lambda _, info, *__: seen.extend(requested_extensions(info)) or vk.VK_ERROR_INITIALIZATION_FAILED,
    )
    with pytest.raises(vkaccel.DeviceError, match="INITIALIZATION_FAILED"):
        Context(replace(adapters()[0], extensions=frozenset([PORTABILITY_SUBSET] if offered else [])))
    assert (PORTABILITY_SUBSET in seen) == offered
