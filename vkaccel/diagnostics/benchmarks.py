"""The benchmarks of the hardware report: one for each hot kernel, timed on the device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vkaccel.builder import GraphBuilder
from vkaccel.compiler import checked, compile_model
from vkaccel.diagnostics.ceilings import Ceilings
from vkaccel.diagnostics.profile import profile
from vkaccel.errors import OutOfMemoryError, UnsupportedError
from vkaccel.graph.dtypes import BF16, FP16, FP32, INT8, INT32
from vkaccel.plan.specs import DType, Shape, TensorSpec
from vkaccel.runtime.device import Device
from vkaccel.runtime.load import options_for


class Benchmark(NamedTuple):
    name: str
    dtype: DType
    shapes: list[Shape]  # of the operands
    flops: int
    build: Callable[..., TensorSpec]  # given a GraphBuilder and the operands


def _softmax(b: GraphBuilder, x: TensorSpec) -> Any:
    powers = b.exp(b.sub(x, b.reduce_max(x, axis=1)))
    return b.mul(powers, b.reciprocal(b.reduce_sum(powers, axis=1)))


def _paged(name: str, dtype: DType, batch: int, heads: int, block: int) -> Benchmark:
    """With contexts of 8,192 tokens in tables for 32,768."""
    used, table = 8192 // block, np.zeros((batch, 32768 // block), INT32)
    table[:, :used] = np.random.default_rng(0).permutation(batch * used).reshape(batch, used)
    cache = (batch * used, block, 1, 128)
    return Benchmark(
        f"paged attention, {name} at batch {batch}",
        dtype,
        [(batch, heads, 128), cache, cache],
        4 * batch * heads * 8192 * 128,
        lambda b, *operands: b.paged_attention(*operands, table, [8192] * batch, scale=1, dtype=FP32),
    )


def benchmarks(device: Device) -> Iterator[Benchmark]:
    """A CPU gets smaller ones."""
    n, less = (512, 32) if device.info.kind == "cpu" else (4096, 1)
    image, heads = (32 // less, 56, 56, 128), (4, 8, n // 2, 64)
    for dtype in (FP32, FP16, INT8):
        yield Benchmark(f"MATMUL {n}x{n}x{n}", dtype, [(1, n, n)] * 2, 2 * n**3, lambda b, x, y: b.matmul(x, y))
        yield Benchmark(
            f"CONV2D 3x3 of {'x'.join(map(str, image))}",
            dtype,
            [image],
            2 * int(np.prod(image)) * 9 * 128,
            lambda b, x: b.conv2d(x, np.ones((128, 3, 3, 128)), [0], pad=[1] * 4),
        )
    for dtype in (FP32, FP16):
        flops, name = 4 * int(np.prod(heads)) * heads[2], f"attention {'x'.join(map(str, heads))}"
        yield Benchmark(name, dtype, [heads] * 3, flops, lambda b, *operands: b.attention(*operands)[0])
    for dtype in (BF16, FP16):
        yield _paged("Case1", dtype, 256 // less, 16, 128)
        yield _paged("Case2", dtype, 64 // less, 64, 64)
    large = (4 * n, 4096)
    yield Benchmark(f"MATMUL 1x{4 * n}x4096", FP32, [(1, 1, 4 * n), (1, *large)], 0, lambda b, x, y: b.matmul(x, y))
    yield Benchmark("ADD", FP32, [large] * 2, 0, lambda b, x, y: b.add(x, y))
    yield Benchmark("softmax", FP32, [large], 0, _softmax)
    yield Benchmark("REDUCE_SUM of rows", FP32, [large], 0, lambda b, x: b.reduce_sum(x, axis=1))
    yield Benchmark("TRANSPOSE", FP32, [large], 0, lambda b, x: b.transpose(x, perms=(1, 0)))
    yield Benchmark(
        "DEPTHWISE_CONV2D 3x3", FP32, [image], 0, lambda b, x: b.depthwise_conv2d(x, np.ones((3, 3, 128, 1)), [0])
    )


def measure(device: Device, benchmark: Benchmark, ceilings: Ceilings, seconds: float) -> dict[str, Any]:
    """The share is of whichever binds: FP32 multiply-adds, or bytes in and out at the rate of reads."""
    builder, random = GraphBuilder(), np.random.default_rng(0)
    operands = [builder.input(f"x{number}", shape, benchmark.dtype) for number, shape in enumerate(benchmark.shapes)]
    graph, row = (
        builder.build(benchmark.build(builder, *operands)),
        {"name": benchmark.name, "dtype": str(benchmark.dtype)},
    )
    noise = (random.uniform(-0.5, 0.5, 2**20 + 1) * (200 if benchmark.dtype == INT8 else 1)).astype(benchmark.dtype)
    try:
        plan = compile_model(checked(graph), options_for(device), device.limits)
        inputs = {spec.name: device.tensor(np.resize(noise, spec.shape)) for spec in graph.inputs}
        steps = profile(device, plan, inputs, seconds)
    except (UnsupportedError, OutOfMemoryError) as error:
        return row | {"skipped": str(error)}
    time, nbytes = sum(step["seconds"] for step in steps), sum(x.nbytes for x in (*graph.inputs, *graph.outputs))
    least, bound = max((benchmark.flops / ceilings.flops, "FP32 compute"), (nbytes / ceilings.read_rate, "memory"))
    kernels = list(dict.fromkeys(step["kernel"] for step in steps))
    return row | {
        "kernels": kernels,
        "seconds": time,
        "flops": benchmark.flops,
        "bound": bound,
        "share": time and least / time,
    }
