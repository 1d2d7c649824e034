import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vkaccel
from tests.support import GIB, MEMORY_TABLES, copy, identity_graph
from vkaccel.lowering import lower
from vkaccel.lowering.memory.schedule import Step
from vkaccel.native import memory
from vkaccel.native.api import vk
from vkaccel.native.instance import validation_messages
from vkaccel.native.memory_types import MemoryType, choose_domains

APPLE = [MemoryType(0, GIB, True, False, False, False), MemoryType(1, GIB, True, True, True, True)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (MEMORY_TABLES["discrete"], {"device": 0, "shared": 3, "host": 2}),
        (MEMORY_TABLES["discrete"][:3], {"device": 0, "host": 2}),
        (MEMORY_TABLES["phone"], {"device": 1, "shared": 1, "host": 1}),
        (APPLE, {"device": 1, "shared": 1, "host": 1}),
    ],
)
def test_domains_prefer_cached_memory_for_the_host(table, expected):
    for types in (table, table[::-1]):
        assert {domain: kind.number for domain, kind in choose_domains(types).items()} == expected


@given(st.lists(st.tuples(st.integers(1, memory.BLOCK_BYTES // 3), st.integers(0, 9), st.booleans()), max_size=30))
def test_buffers_never_overlap_and_freed_memory_comes_back(own_device, steps):
    backend, live = own_device._open_state(), []
    for nbytes, victim, frees in steps:
        live.append(backend.allocator.allocate(nbytes, "device"))
        assert live[-1].nbytes >= nbytes and live[-1].offset % memory.ALIGNMENT == 0
        assert live[-1].offset + live[-1].nbytes <= live[-1].block.nbytes
        spans = sorted((id(buffer.block), buffer.offset, buffer.nbytes) for buffer in live)
        assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(spans))
        if frees:
            live.pop(victim % len(live))
    live.clear()
    assert backend.context.live_objects["DeviceMemory"] <= 1


def test_small_tensors_share_one_allocation(own_device):
    tensors = [own_device.empty(100, np.float32) for _ in range(5000)]
    assert own_device._open_state().context.live_objects["DeviceMemory"] == 1 < len(tensors)


def test_memory_that_is_not_coherent_is_flushed_and_invalidated(any_memory_device, monkeypatch):
    calls, program = [], vkaccel.load(identity_graph(1), device=any_memory_device)
    for name in ("vkFlushMappedMemoryRanges", "vkQueueSubmit", "vkInvalidateMappedMemoryRanges"):
        real = getattr(vk, name)
        monkeypatch.setattr(
            vk, name, lambda *arguments, name=name, real=real: calls.append(name[2]) or real(*arguments)
        )
    program.run({"x": [1]})
    coherent = any_memory_device._open_state().allocator.domains["host"].coherent
    assert "".join(calls) == ("Q" if coherent else "FQI")


def test_the_validation_layer_catches_a_missing_barrier(own_device, monkeypatch):
    builder = vkaccel.GraphBuilder()
    plan = lower(builder.build(copy(builder, copy(builder, builder.input("x", (9,))))), own_device.limits)
    monkeypatch.setattr("vkaccel.lowering.memory.schedule", lambda steps, *_: (tuple(Step(x, False) for x in steps),))
    vkaccel.Program(own_device, plan).run({"x": np.zeros(9)})
    assert any("READ_AFTER_WRITE" in message.replace("-", "_") for message in validation_messages)
    validation_messages.clear()
