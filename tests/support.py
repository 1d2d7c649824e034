"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import vkaccel
from vkaccel.diagnostics.oracles import ascending_sum, matmul_error
from vkaccel.lowering import lower
from vkaccel.native.memory_types import MemoryType
from vkaccel.passes import optimize, prepare
from vkaccel.passes.folding import stand_ins
from vkaccel.plan.plan import padded

ROOT = Path(__file__).resolve().parent.parent
GIB = 2**30

MEMORY_TABLES = {
    "discrete": [
        MemoryType(0, 8 * GIB, local=True, visible=False, coherent=False, cached=False),
        MemoryType(1, 16 * GIB, local=False, visible=True, coherent=True, cached=False),
        MemoryType(2, 16 * GIB, local=False, visible=True, coherent=True, cached=True),
        MemoryType(3, GIB // 4, local=True, visible=True, coherent=True, cached=False),
    ],
    "phone": [
        MemoryType(0, 4 * GIB, local=True, visible=True, coherent=True, cached=False),
        MemoryType(1, 4 * GIB, local=True, visible=True, coherent=False, cached=True),
    ],
}


# Made-up limits, each of which forces small tensors to be split.
TIGHT_BUDGETS = {
    "range": {"max_buffer_range": 4096, "max_texels": 256},
    "workgroups": {"max_workgroups": (1, 1, 1)},
    "trips": {"max_loop_trips": 4},
    "work": {"max_submit_work": 10**6},
}


def shared(relative):
    """A file of the data that lies beside the checkout."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{relative} is absent")
    return path


def unshared_device(selector):
    """Devices on one GPU share their native state, and this one does not."""
    with mock.patch("vkaccel.runtime.device._backends", {}):
        return vkaccel.Device(selector)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matmul_graph(batch, m, k, n, dtype=np.float32):
    builder = vkaccel.GraphBuilder()
    a, b = builder.input("a", (batch, m, k), dtype), builder.input("b", (batch, k, n), dtype)
    return builder.build(builder.matmul(a, b, name="y"))


def copy(builder, x, name=None):
    """An operator that takes a dispatch and a tensor of its own, as IDENTITY does not."""
    return builder.concat(x, axis=0, name=name)


def identity_graph(*shape):
    builder = vkaccel.GraphBuilder()
    return builder.build(builder.identity(builder.input("x", shape), name="y"))


def optimized(graph, device=None):
    if device is None:
        return optimize(graph, stand_ins)
    return optimize(graph, lambda part: vkaccel.load(part, device=device, optimize=False).run())


def run_guarded(device, plan, inputs):
    """Runs with NaN in the outputs and in the padding after every tensor, and checks that nothing strays."""

    def guarded(spec):
        tensor = device.empty(spec.shape, spec.dtype, "host")
        tensor._open_state().mapped()[:] = 0xFF
        return tensor, device.tensor(np.full(256, -1, np.int8), "host")  # the next allocation, as a rule

    with vkaccel.Program(device, plan) as program:
        sources, targets = ({spec.name: guarded(spec) for spec in specs} for specs in (program.inputs, program.outputs))
        for name, (tensor, _) in sources.items():
            tensor.write(inputs[name])
        bound = ({name: tensor for name, (tensor, _) in group.items()} for group in (sources, targets))
        results = {name: tensor.numpy() for name, tensor in program.submit(*bound).result().items()}
    for name, (tensor, guard) in targets.items():
        assert (tensor._open_state().mapped()[padded(results[name].nbytes) :] == 0xFF).all(), (
            f"wrote past the end of {name}"
        )
        assert (guard.numpy() == -1).all(), f"wrote into the tensor after {name}"
    for name, (tensor, _) in sources.items():
        assert tensor.numpy().tobytes() == inputs[name].tobytes(), f"wrote into input {name}"
    return results


def check_matmul(device, limits, shape, *, frozen=False, strict=False):
    """Checks one product against float64, or bit for bit if strict. Returns the plan."""
    batch, m, k, n = shape
    a, b = normal(1, batch, m, k), normal(2, batch, k, n)
    plan = lower(prepare(matmul_graph(*shape), {"b": b} if frozen else None), limits, strict)
    result = run_guarded(device, plan, {"a": a, "b": b})["y"]
    if strict:
        assert result.tobytes() == ascending_sum(a, b).tobytes()
    else:
        assert matmul_error(result, a, b) < 1
    return plan


def run_python(source, timeout=120, **environment):
    """Runs a script in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout, cwd=ROOT
    )


def anonymous_bytes():
    """The process's resident memory, less the pages of files that it has mapped."""
    status = Path("/proc/self/status").read_text("utf-8")
    return 1024 * sum(int(line.split()[1]) for line in status.splitlines() if line.startswith(("RssAnon", "RssShmem")))
