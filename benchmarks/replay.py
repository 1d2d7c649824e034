"""A graph that was recorded ahead, against the same plan recorded and submitted dispatch by dispatch."""

import argparse
import json
import re
import statistics
from collections.abc import Callable
from itertools import chain
from time import perf_counter

import numpy as np
from rich.table import Table

import vkaccel
from benchmarks.attention import paged_operands
from benchmarks.networks import MADE
from vkaccel.compiler import checked, compile_model
from vkaccel.diagnostics.timing import duration
from vkaccel.formats import read_model
from vkaccel.native.commands import Barrier, Recording
from vkaccel.native.queue import Batch
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.runtime.load import options_for

PAIRS, ROUNDS = 8, 10
STUDENT_T = 2.365  # for a 95% interval from eight pairs


def workload(name: str) -> tuple[vkaccel.Graph, dict[str, np.ndarray]]:
    if name == "minilm":
        files = json.loads((MADE / name / "desc.json").read_text())
        inputs = zip(files["ifm_name"], files["ifm_file"], strict=True)
        return read_model(MADE / name / "model.tosa"), {key: np.load(MADE / name / file) for key, file in inputs}
    builder, operands = vkaccel.GraphBuilder(), paged_operands(name)
    specs = [builder.input(role, x.shape, x.dtype) for role, x in operands.items()]
    return builder.build(builder.paged_attention(*specs, scale=1, dtype=np.float32)), operands


def both_ways(device: vkaccel.Device, name: str) -> tuple[list[Callable[[], tuple[float, float]]], int]:
    """Each call gives the host's total time, and the time that the device spent in dispatches."""
    graph, inputs = workload(name)
    plan = compile_model(checked(graph), options_for(device), device.limits)
    backend = device._open_state()
    stopwatch = Stopwatch(backend, plan.dispatches)
    program = vkaccel.Program(device, plan, stopwatch=stopwatch)
    tensors = {name: device.tensor(values) for name, values in inputs.items()}
    outputs = {spec.name: device.empty(*spec[1:]) for spec in plan.outputs}
    job = program.submit(tensors, outputs)
    bound, (output, *_) = job._run, outputs.values()
    job.result()

    def ahead() -> None:
        backend.queue.submit(bound.recorder.batches[0], bound.held, bound.shared).wait()

    def one_by_one() -> None:
        steps = chain(*bound.recorder.layout.stages[0])
        commands = (list(bound.recorder.commands(bound.loaded, [step])) for step in steps)
        for each in chain(commands, [[Barrier(later="host")]]):
            last = backend.queue.submit([Batch([Recording(backend.context, each)])], bound.held, bound.shared)
        last.wait()

    def timed(run: Callable[[], None]) -> tuple[float, float]:
        start = perf_counter()
        run()
        return perf_counter() - start, sum(stopwatch.seconds())

    results = []
    for run in (ahead, one_by_one):
        output.write(np.full(output.shape, np.nan))
        run()
        results.append(output.numpy())
    np.testing.assert_allclose(*results, rtol=0, equal_nan=False)
    return [lambda: timed(ahead), lambda: timed(one_by_one)], len(plan.dispatches)


def replay(device: vkaccel.Device, options: argparse.Namespace) -> Table:
    caption = f"{PAIRS} adjacent pairs in alternating order, of {ROUNDS} rounds each with the first dropped."
    headings = ("Graph", "Dispatches", "Time", "One by one", "Recorded ahead", "Change", "95% interval")
    table = Table(*headings, box=None, caption=caption, caption_justify="left")
    for name in filter(re.compile(options.pattern).search, ("Case1", "Case2", "minilm")):
        (calls, dispatches), means = both_ways(device, name), np.zeros((PAIRS, 2, 2))
        for pair in range(PAIRS):
            for way in (pair % 2, 1 - pair % 2):
                means[pair, way] = np.mean([calls[way]() for _ in range(ROUNDS)][1:], axis=0)
        for label, (ahead, one_by_one) in zip(("host total", "device"), means.T, strict=True):
            changes = ahead / one_by_one - 1
            change, margin = changes.mean(), STUDENT_T * statistics.stdev(changes) / PAIRS**0.5
            times = duration(one_by_one.mean()), duration(ahead.mean())
            interval = f"{change - margin:+.1%} to {change + margin:+.1%}"
            table.add_row(name, str(dispatches), label, *times, f"{change:+.1%}", interval)
    return table
