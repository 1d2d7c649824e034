"""Describes a Plan, and times each of its dispatches on the device."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from vkaccel.diagnostics.timing import time_calls
from vkaccel.lowering.memory import lay_out
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.plan.plan import Dispatch, Plan
from vkaccel.plan.sizes import hint
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program


def described(dispatch: Dispatch) -> dict[str, Any]:
    """Its bytes are those of the windows that it binds, which may be more than it touches."""
    return {
        "operators": list(dispatch.source.operators),
        "result": dispatch.source.result,
        "kernel": dispatch.kernel.module.name,
        "flops": hint(dispatch.flops),
        "bytes": sum(hint(window.nbytes) for window in dispatch.windows.values()),
    }


def summary(plan: Plan) -> dict[str, int]:
    arena, stages = lay_out(plan)
    steps = [step for submits in stages for submit in submits for step in submit]
    return {
        "dispatches": len(steps),
        "barriers": sum(step.after_barrier for step in steps),
        "submits": sum(map(len, stages)),
        "pipelines": len({step.dispatch.kernel for step in steps}),
        "weight_bytes": sum(storage.nbytes for storage in plan.constants),
        "arena_bytes": sum(arena.pool_sizes),
    }


def profile(device: Device, plan: Plan, inputs: Mapping[str, Any], seconds: float) -> list[dict[str, Any]]:
    """Each dispatch, with its median time over runs that take about `seconds` in all."""
    stopwatch, samples = Stopwatch(device._open_state(), plan.dispatches), list[list[float]]()
    with Program(device, plan, stopwatch=stopwatch) as program:
        program.run(inputs)

        def sample() -> None:
            program.run(inputs)
            samples.append(stopwatch.seconds())

        time_calls(sample, seconds)
    times = map(statistics.median, zip(*samples, strict=True))
    return [described(dispatch) | {"seconds": time} for dispatch, time in zip(plan.dispatches, times, strict=True)]


def trace(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The dispatches end to end, in the Trace Event format that Perfetto opens."""
    events, clock = [], 0.0
    for row in rows:
        name, length = "+".join(row["operators"]) or "output", row["seconds"] * 1e6
        events.append(
            {"name": name, "cat": row["kernel"], "ph": "X", "pid": 1, "tid": 1, "ts": clock, "dur": length, "args": row}
        )
        clock += length
    return {"traceEvents": events}
