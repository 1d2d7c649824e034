"""The hardware report's matmuls and attention, beside PyTorch on CUDA."""

import argparse
import re
import subprocess
from pathlib import Path

from rich.table import Table

import vkaccel
from benchmarks.attention import verdict
from vkaccel.diagnostics.benchmarks import benchmarks, measure
from vkaccel.diagnostics.ceilings import measure_ceilings
from vkaccel.diagnostics.timing import duration

# The share of PyTorch's rate to reach.
TARGETS = {
    ("MATMUL", "float32"): 0.8,
    ("MATMUL", "float16"): 0.6,
    ("attention", "float32"): 0,
    ("attention", "float16"): 0,
}


def cuda(device: vkaccel.Device, options: argparse.Namespace) -> Table | str:
    probe = [options.torch_python, "-c", f"import torch; torch.zeros(1, device={options.torch_device!r})"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        return f"{options.torch_python} has no PyTorch that runs on {options.torch_device}; see --torch-python."
    table, ceilings = (
        Table("Workload", "Type", "vkaccel", "PyTorch", "Share", "Target", box=None),
        measure_ceilings(device),
    )
    size = next(benchmarks(device)).shapes[0][1]
    for benchmark in benchmarks(device):
        key = benchmark.name.split()[0], str(benchmark.dtype)
        if key in TARGETS and benchmark.flops and re.search(options.pattern, benchmark.name):
            ours = measure(device, benchmark, ceilings, 3 * options.seconds)["seconds"]
            script = Path(__file__).with_name("torch_peer.py")
            theirs = float(
                subprocess.check_output([options.torch_python, script, options.torch_device, *key, str(size)])
            )
            target = f"{TARGETS[key]:.0%} {verdict(theirs / ours >= TARGETS[key])}" if TARGETS[key] else ""
            table.add_row(benchmark.name, key[1], duration(ours), duration(theirs), f"{theirs / ours:.0%}", target)
    return table
