"""The host's CPU time for a run at a shape not seen before, on an AMD driver that executes nothing."""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from time import process_time

import numpy as np
from rich.table import Table

import vkaccel
from benchmarks import zoo
from vkaccel.diagnostics.timing import duration

FIRST_FEW, RUNS = 5, 300
PROMPT_TOKENS = 12
ON_NAVI31 = [zoo.ZOO.parents[2] / "shared" / "drivers" / "on.sh", zoo.ZOO.with_name("drivers"), "navi31"]
Runs = Iterator[Callable[[], object]]


def decoding(program: vkaccel.Program, random: np.random.Generator) -> Runs:
    """A prompt and then a token at a time, with the growing cache in Tensors."""
    device = program.device
    past = {name: device.tensor(values) for name, values in zoo.empty_cache(1).items()}

    def step(tokens: zoo.Inputs) -> None:
        inputs = tokens | past
        _, *cache = program.output_specs(inputs)
        out = {spec.name: device.empty(spec.shape, spec.dtype) for spec in cache}
        program.submit(inputs, out).result()
        past.update(zip(past, out.values(), strict=True))

    yield partial(step, zoo.tokens(random, 1, 0, PROMPT_TOKENS))
    for length in count(PROMPT_TOKENS):
        yield partial(step, zoo.tokens(random, 1, length, 1))


def new_shapes(program: vkaccel.Program, model: zoo.Model, random: np.random.Generator) -> Runs:
    seen = set()
    while True:
        inputs = model.random_inputs(random)
        if (shapes := tuple(x.shape for x in inputs.values())) not in seen:
            seen.add(shapes)
            yield partial(program.run, inputs)


def measured(name: str) -> tuple[list[float], int]:
    """The seconds of each run, and the number of plans."""
    model, random, seconds = zoo.MODELS[name], np.random.default_rng(0), []
    program = vkaccel.load(model.path)
    runs = decoding(program, random) if name.startswith("SmolLM2") else new_shapes(program, model, random)
    for run in islice(runs, FIRST_FEW + RUNS):
        start = process_time()
        run()
        seconds.append(process_time() - start)
    return seconds, len(program._open_state().plans.recent)


def shapes(device: vkaccel.Device, options: argparse.Namespace) -> Table:
    caption = f"Host CPU time on navi31, over {RUNS} new shapes after the first {FIRST_FEW}."
    table = Table("Model", "Mean", "Median", "Slowest", "First run", "Plans", box=None, caption=caption)
    for name in filter(re.compile(options.pattern).search, zoo.MODELS):
        command = [*ON_NAVI31, sys.executable, "-m", "benchmarks.shapes", name]
        seconds, plans = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
        later = seconds[FIRST_FEW:]
        times = statistics.mean(later), statistics.median(later), max(later), seconds[0]
        table.add_row(name, *map(duration, times), str(plans))
    return table


if __name__ == "__main__":
    print(json.dumps(measured(sys.argv[1])), flush=True)
