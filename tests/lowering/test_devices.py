"""Whole workloads, lowered for devices that are not here."""

import shutil
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import vkaccel
from scripts.build_shaders import SPIRV
from tests.lowering.devices import DEVICES, assert_within, workgroup
from tests.support import ROOT, matmul_graph, optimized, shared
from vkaccel.formats import read_model
from vkaccel.graph import dtypes as t
from vkaccel.lowering import lower
from vkaccel.passes import prepare
from vkaccel.spirv import modules

each_device = pytest.mark.parametrize("limits", DEVICES.values(), ids=DEVICES)


@cache
def network(name):
    path = ROOT / ".tools" / "networks" / name if name in ("resnet18", "minilm") else shared(f"models/{name}")
    if not path.exists():
        pytest.skip("`make bench` exports it")
    return optimized(prepare(read_model(path / "model.tosa")))


@each_device
@pytest.mark.parametrize("name", ["resnet18", "minilm", "resnet18_int8", "face_detection", "hand_landmark"])
def test_networks(limits, name):
    assert_within(lower(network(name), limits), limits)


def assert_every_candidate_within(graph, limits):
    choices = lower(graph, limits).choices
    for number in range(max(len(names) for names, _ in choices.values())):
        picks = {site: names[number % len(names)] for site, (names, _) in choices.items()}
        assert_within(lower(graph, replace(limits, tuned=picks)), limits)


@each_device
@pytest.mark.parametrize("dtype", [t.BF16, t.FP16], ids=str)
@pytest.mark.parametrize(
    "case", [(256, 16, 128, 128), (64, 64, 128, 64), (64, 64, 256, 64)], ids=["Case1", "Case2", "Case3"]
)
def test_paged_attention(limits, dtype, case):
    (batch, heads, dim, block), b = case, vkaccel.GraphBuilder()
    caches = (b.input(name, (batch * 8192 // block, block, 1, dim), dtype) for name in "kv")
    indices = b.input("table", (batch, 32768 // block), np.int32), b.input("lengths", (batch,), np.int32)
    graph = b.build(b.paged_attention(b.input("q", (batch, heads, dim), dtype), *caches, *indices, dtype=t.FP32))
    assert_every_candidate_within(graph, limits)


@each_device
@pytest.mark.parametrize("dtype", [t.FP32, t.FP16, t.INT8], ids=str)
def test_every_candidate_of_a_product(limits, dtype):
    assert_every_candidate_within(matmul_graph(1, 2048, 1000, 2048, dtype), limits)


@pytest.mark.parametrize(
    ("device", "dtype", "kernel"),
    [
        ("NVIDIA", t.FP32, "matmul_tiles"),
        ("NVIDIA", t.BF16, "matmul_tiles"),
        ("NVIDIA", t.FP16, "matmul_halves"),
        ("NVIDIA", t.FP8E4M3, "matmul_halves"),
        ("NVIDIA", t.INT8, "matmul_bytes"),
        ("NVIDIA", t.INT16, "matmul_tiles"),
        ("Mali", t.INT8, "matmul_dots"),
        ("Apple", t.FP16, "matmul_tiles"),
    ],
    ids=str,
)
def test_only_what_loses_nothing_goes_on_narrow_instructions(device, dtype, kernel):
    (dispatch,) = lower(matmul_graph(1, 2048, 512, 2048, dtype), DEVICES[device]).dispatches
    assert dispatch.kernel.module.name == f"{kernel}.ieee"


def test_the_check_reads_shared_memory_from_the_module():
    plan = lower(matmul_graph(1, 4096, 512, 4096), DEVICES["NVIDIA"])
    assert workgroup(plan.dispatches[0].kernel) == ([16, 16, 1], 2 * 16 * (4 * 130 + 4 * 128))
    with pytest.raises(AssertionError):
        assert_within(plan, DEVICES["Apple"])


@pytest.mark.parametrize(
    "name", [name for name, m in modules().items() if m.features <= DEVICES["Apple"].features and "texels" not in name]
)
def test_what_apple_devices_use_translates_to_metal(name):
    if not shutil.which("spirv-cross"):
        pytest.skip("SPIRV-Cross is not installed")
    command = ["spirv-cross", "--msl", "--msl-version", "20300", SPIRV / f"{name}.spv"]
    assert "kernel void main0" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
