"""The tables that `make bench` prints."""

import argparse
import re
import statistics
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from rich.table import Table

import vkaccel
from benchmarks.operators import CASES, SIZES, Operator
from benchmarks.peers import compare
from benchmarks.workloads import WORKLOADS
from vkaccel.diagnostics.ceilings import Ceilings, measure_ceilings
from vkaccel.diagnostics.timing import duration, time_calls
from vkaccel.lowering import lower
from vkaccel.passes import prepare

DTYPES = {"FP32": np.float32, "FP16": np.float16, "INT8": np.int8}


def least_time(workload, ceilings: Ceilings) -> tuple[float, str]:
    return max(
        (workload.flops / ceilings.flops, "compute"),
        (workload.bytes_read / ceilings.read_rate, "reads"),
        (ceilings.round_trip, "round trip"),
    )


def matmul(device: vkaccel.Device, options: argparse.Namespace) -> Table:
    samples = [measure_ceilings(device)]
    names = [name for name in WORKLOADS if re.search(options.pattern, name)]
    results = {name: compare(name, options.peers, options, device.info.kind == "cpu") for name in names}
    samples.append(measure_ceilings(device))
    flops, read_rates, round_trips = zip(*samples, strict=True)
    ceilings = Ceilings(max(flops), max(read_rates), min(round_trips))
    caption = (
        f"Ceilings: {ceilings.flops / 1e9:.0f} GFLOP/s, {ceilings.read_rate / 1e9:.1f} GB/s of reads, "
        f"{duration(ceilings.round_trip)} round trip"
    )
    table = Table(
        "Workload",
        "vkaccel",
        "GFLOP/s",
        "Share of ceiling",
        "Best peer",
        "Speed-up",
        "Target",
        box=None,
        caption=caption,
        caption_justify="left",
    )
    for name, times in results.items():
        workload, ours = WORKLOADS[name], times.pop("vkaccel")
        floor, bound = least_time(workload, ceilings)
        cells = [workload.name, duration(ours), f"{workload.flops / ours / 1e9:.1f}", f"{floor / ours:.0%} ({bound})"]
        if times:
            peer = min(times, key=times.get)
            verdict = "met" if times[peer] / ours >= workload.target else "MISSED"
            cells += [
                f"{peer} {duration(times[peer])}",
                f"{times[peer] / ours:.1f}x",
                f"{workload.target:g}x {verdict}",
            ]
        table.add_row(*cells)
    return table


def on_device(
    device: vkaccel.Device, graph: vkaccel.Graph, inputs: dict[str, np.ndarray], **changes: str
) -> Callable[[], object]:
    program = vkaccel.Program(device, lower(prepare(graph), replace(device.limits, **changes)))
    tensors = {name: device.tensor(values) for name, values in inputs.items()}
    out = {spec.name: device.empty(spec.shape, spec.dtype) for spec in program.outputs}
    program.submit(tensors, out).result()
    return lambda: program.submit(tensors, out).result()


def yardstick(device: vkaccel.Device, flops: int, nbytes: int) -> tuple[Callable[[], object], float]:
    """A call to measure against, and how many of it would do the same work: a MATMUL, or else a plain copy."""
    builder = vkaccel.GraphBuilder()
    x = np.ones((1, 1024, 1024) if flops else nbytes // 8, np.float32)
    operand = builder.input("x", x.shape)
    result = builder.matmul(operand, x) if flops else builder.identity(operand)
    # In the GPU class, IDENTITY is a plain copy of vec4s between storage buffers.
    changes = {} if flops else {"kernel_class": "gpu"}
    return on_device(device, builder.build(result), {"x": x}, **changes), flops / 2**31 if flops else 1


def operators(device: vkaccel.Device, options: argparse.Namespace) -> Table:
    caption = (
        "Tensors stay on the device. A share is of our MATMUL's rate or of a vec4 copy's; ncnn is NumPy in and out."
    )
    table = Table(
        "Family", "Operator", "Input", *DTYPES, "Against ncnn", box=None, caption=caption, caption_justify="left"
    )
    turn = options.seconds / 6
    for name, case in CASES.items():
        for size in SIZES:
            if not re.search(options.pattern, f"{case.family} {name} {size}"):
                continue
            workload, cells = Operator(name, size, options.seed), []
            for label, dtype in DTYPES.items():
                if label not in case.dtypes:
                    cells.append("")
                    continue
                graph, inputs = workload.graph(np.dtype(dtype))
                call = on_device(device, graph, inputs)
                if size == "small":
                    cells.append(duration(time_calls(call, options.seconds).median))
                    continue
                flops, nbytes = workload.costs(graph)
                reference, scale = yardstick(device, flops, nbytes)
                rounds = [[time_calls(each, turn).median for each in (call, reference)] for _ in range(options.rounds)]
                ours, share = (
                    statistics.median(a for a, _ in rounds),
                    statistics.median(b * scale / a for a, b in rounds),
                )
                rate = f"{flops / ours / 1e9:.0f} GFLOP/s" if flops else f"{nbytes / ours / 1e9:.1f} GB/s"
                cells.append(f"{duration(ours)}, {rate}, {share:.0%}")
            against = ""
            if case.onnx and "ncnn" in options.peers:
                brief = argparse.Namespace(**vars(options) | {"seconds": turn})
                times = compare(workload.key, ["ncnn"], brief, device.info.kind == "cpu" and size == "large")
                against = (
                    f"{duration(times['ncnn'])}, {times['ncnn'] / times['vkaccel']:.1f}x"
                    if "ncnn" in times
                    else "left out"
                )
            table.add_row(case.family, name, "x".join(map(str, graph.inputs[0].shape)), *cells, against)
    return table
