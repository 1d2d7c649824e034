"""Builds a graph, saves it as TOSA, runs it on the best device, and checks and times the result."""

import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np

import vkaccel

SIZE = 1024

random = np.random.default_rng(0)
x, weights = random.standard_normal((2, 1, SIZE, SIZE), np.float32)

builder = vkaccel.GraphBuilder()
y = builder.matmul(builder.input("x", x.shape), builder.constant(weights), name="y")
with tempfile.TemporaryDirectory() as folder:
    builder.build(y).save(Path(folder, "model.tosa"))
    program = vkaccel.load(Path(folder, "model.tosa"))

result = program.run({"x": x})["y"]
seconds = statistics.median(timeit.repeat(lambda: program.run({"x": x}), number=1, repeat=20))

expected = x.astype(np.float64) @ weights
error = np.abs(result - expected).max() / np.abs(expected).max()
info = program.device.info
print(f"Device: {info.name}" + (" (a CPU driver: right, but far slower than a GPU)" if info.kind == "cpu" else ""))
print(f"Graph:  MATMUL {SIZE} x {SIZE} x {SIZE}, FP32")
print(f"Check:  {'passed' if error < 1e-5 else 'FAILED'}; the largest error against float64 is {error:.1e}")
print(f"Speed:  {seconds * 1e3:.1f} ms, {2 * SIZE**3 / seconds / 1e9:.0f} GFLOP/s, from NumPy in to NumPy out")
raise SystemExit(0 if error < 1e-5 else 1)
