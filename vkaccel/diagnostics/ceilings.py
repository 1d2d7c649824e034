"""Measures the most that a device can do, with shaders/ceiling.comp."""

from typing import NamedTuple

import numpy as np

from vkaccel.diagnostics.timing import time_calls
from vkaccel.graph.dtypes import FP32
from vkaccel.lowering import assemble
from vkaccel.lowering.planner import Planner
from vkaccel.lowering.split import Axis
from vkaccel.lowering.views import Box
from vkaccel.plan.plan import VECTOR_BYTES, Dispatch
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program

_REPEATS = 16


class Ceilings(NamedTuple):
    flops: float  # FP32 operations a second, a multiply-add counting as two
    read_rate: float  # bytes a second, from more memory than caches hold
    round_trip: float  # seconds to submit the smallest dispatch and see it end


def measure_ceilings(device: Device, seconds: float = 0.2) -> Ceilings:
    """Each is the best call of the best of several kernel shapes, run for `seconds` each."""
    cpu = device.info.kind == "cpu"
    width = device.limits.subgroup_size if cpu else 128
    workgroups, trips = (128, 1000) if cpu else (4096, 200)
    flops = max(
        workgroups
        * width
        * trips
        * _REPEATS
        * chains
        * 8
        / _fastest(device, seconds, workgroups, width, 1, chains, trips)
        for chains in (2, 3, 4, 6)
    )
    nbytes = 2**26 if cpu else 2**28
    read = min(
        _fastest(device, seconds, nbytes // (VECTOR_BYTES * width * reads), width, reads, 1, 0)
        for reads in (4, 32, 128)
    )
    return Ceilings(flops, nbytes / read, _fastest(device, seconds, 1, 1, 1, 1, 0))


def _fastest(device: Device, seconds: float, workgroups: int, width: int, reads: int, chains: int, trips: int) -> float:
    planner = Planner(device.limits)
    kernel = planner.kernel(
        "ceiling", {"WIDTH": width, "READS": reads, "CHAINS": chains, "REPEATS": _REPEATS, "TRIPS": trips}
    )
    source = planner.constant("source", np.full((workgroups, 4 * width * reads), 0.01, FP32))
    sink = planner.window(planner.scratch("sink", (4,), FP32), written=True)

    def build(box: Box) -> Dispatch:
        (span,) = box
        windows = {0: planner.window(source.along(0, span)), 1: sink}
        return Dispatch(kernel, windows, {}, (span.size, 1, 1), trips, span.size * trips * 1000)

    planner.emit([Axis(workgroups)], build)
    with Program(device, assemble(planner, {}, {})) as program:
        program.run()
        return time_calls(program.run, seconds).fastest
