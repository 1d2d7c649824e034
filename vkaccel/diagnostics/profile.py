"""Describes a Plan, and times each of its dispatches on the device."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from vkaccel.diagnostics.timing import time_calls
from vkaccel.lowering.plan import Dispatch, Plan
from vkaccel.native.stopwatch import Stopwatch
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program


def described(dispatch: Dispatch) -> dict[str, Any]:
    """Its bytes are those of the windows that it binds, which may be more than it touches."""
    source = dispatch.source
    return {
        "operators": [member.kind for member in source.attributes.get("members", [source])] if source else [],
        "result": source.outputs[0] if source and source.outputs else "",
        "kernel": dispatch.kernel.module.name,
        "flops": dispatch.flops,
        "bytes": sum(window.nbytes for window in dispatch.windows.values()),
    }


def summary(plan: Plan) -> dict[str, int]:
    steps = [step for stage in plan.stages for submit in stage.submits for step in submit]
    return {
        "dispatches": len(steps),
        "barriers": sum(step.after_barrier for step in steps),
        "submits": sum(len(stage.submits) for stage in plan.stages),
        "pipelines": len({step.dispatch.kernel for step in steps}),
        "weight_bytes": sum(storage.nbytes for storage in plan.constants),
        "arena_bytes": sum(plan.arena.pool_sizes),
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
