"""Attention: beside the peers, against its own backward pass, and paged, against our MATMUL."""

import argparse
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
from rich.table import Table

import vkaccel
from benchmarks.networks import MADE, peer_report
from benchmarks.tables import yardstick
from tests import attention_reference as reference
from tests.support import normal
from vkaccel.diagnostics.timing import duration, time_calls

# Batch, heads, head size, block size, and the share of MATMUL's rate to reach.
PAGED_CASES = {"Case1": (256, 16, 128, 128, 0.35), "Case2": (64, 64, 128, 64, 0.5), "Case3": (64, 64, 256, 64, 0.5)}
CONTEXT, CAPACITY = 8192, 32768


def paged_operands(name: str) -> dict[str, np.ndarray]:
    batch, heads, dim, block, _ = PAGED_CASES[name]
    return reference.paged_call(0, heads, 1, dim, block, [CONTEXT] * batch, CAPACITY)


def in_turns(calls: list[Callable[[], object]], options: argparse.Namespace) -> list[float]:
    for call in calls:
        call()
    rounds = [[time_calls(call, options.seconds).median for call in calls] for _ in range(options.rounds)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def beside_peers(device: vkaccel.Device, options: argparse.Namespace) -> list[str]:
    q, k, v = (normal(seed, 1, 8, 512, 64) for seed in range(3))
    reference.assert_close(vkaccel.attention(q, k, v, device=device), reference.forward(q, k, v)[0])
    with tempfile.TemporaryDirectory() as cache:
        reports = {peer: peer_report(peer, MADE / "attention.onnx", cache, options) for peer in options.peers}
    (ours,) = in_turns([partial(vkaccel.attention, q, k, v, device=device)], options)
    cells = [duration(ours), f"{4 * q.size * 512 / ours / 1e9:.0f}"]
    if times := {peer: report["warm_median_s"] for peer, report in reports.items() if report}:
        peer = min(times, key=times.get)
        speed_up = times[peer] / ours
        cells += [f"{speed_up:.1f}x {peer} ({duration(times[peer])})", f"4x {verdict(speed_up >= 4)}"]
    return cells


def backward(shape: tuple[int, ...], causal: bool, device: vkaccel.Device, options: argparse.Namespace) -> list[str]:
    q, k, v, grad = (device.tensor(normal(seed, *shape)) for seed in range(4))
    forward = partial(vkaccel.attention, q, k, v, causal=causal, return_lse=True)
    calls = [forward, partial(vkaccel.attention_backward, grad, q, k, v, *forward(), causal=causal)]
    forth, back = in_turns(calls, options)
    rate = 10 * np.prod(shape) * shape[2] / (1 + causal) / back / 1e9
    against = f"{back / forth:.1f} forwards ({duration(forth)})"
    return [duration(back), f"{rate:.0f}", against, f"3.5 {verdict(back <= 3.5 * forth)}"]


def paged(name: str, device: vkaccel.Device, options: argparse.Namespace) -> list[str]:
    operands, target = paged_operands(name), PAGED_CASES[name][-1]
    caches = {role: device.tensor(operands[role]) for role in ("k_cache", "v_cache")}
    call = partial(vkaccel.paged_attention, **operands | caches, scale=1, out_dtype=np.float32)
    np.testing.assert_allclose(call(), reference.paged(**operands, scale=1), rtol=1e-3, atol=1e-3)
    flops = 4 * operands["q"].size * CONTEXT
    product, scale = yardstick(device, flops, 0)
    ours, matmul = in_turns([call, product], options)
    share = matmul * scale / ours
    return [
        duration(ours),
        f"{flops / ours / 1e9:.0f}",
        f"{share:.0%} of MATMUL",
        f"{target:.0%} {verdict(share >= target)}",
    ]


def memory(device: vkaccel.Device, _: argparse.Namespace) -> list[str]:
    sizes = []
    for tokens in (4096, 8192, 16384):
        builder = vkaccel.GraphBuilder()
        x = builder.input("x", (1, 1, tokens, 64))
        results = builder.attention(x, x, x)
        graph = builder.build(results[0], *builder.attention_backward(x, x, x, x, *results)[:3])
        values, program = normal(0, *x.shape), vkaccel.load(graph, device=device)
        out = program.run({"x": values})[results[0].name]
        reference.assert_close(out[:, :, -64:], reference.forward(values[:, :, -64:], values, values)[0])
        sizes.append(f"{program.working_bytes / 2**20:.0f}")
    return ["", "", f"{', '.join(sizes)} MiB"]


ROWS = {
    "forward 8x512x64": beside_peers,
    "backward 8x512x64": partial(backward, (1, 8, 512, 64), False),
    "backward 2x3x1500x80, causal": partial(backward, (2, 3, 1500, 80), True),
    **{f"paged {name}": partial(paged, name) for name in PAGED_CASES},
    "memory of both passes at 4,096, 8,192 and 16,384 tokens": memory,
}


def attention(device: vkaccel.Device, options: argparse.Namespace) -> Table:
    table = Table("Attention", "Time", "GFLOP/s", "Against", "Target", box=None)
    for name in filter(re.compile(options.pattern).search, ROWS):
        table.add_row(name, *ROWS[name](device, options))
    return table
