"""All that one short run can tell of a device."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from vkaccel.diagnostics.benchmarks import benchmarks, measure
from vkaccel.diagnostics.ceilings import measure_ceilings
from vkaccel.diagnostics.selftest import Outcome
from vkaccel.runtime.device import Device
from vkaccel.spirv import modules


def hardware_report(device: Device, outcomes: Sequence[Outcome], seconds: float = 0.2) -> dict[str, Any]:
    backend, ceilings = device._open_state(), measure_ceilings(device, seconds)
    kernels = {}
    for name, module in modules().items():
        if name == "ceiling":  # it computes nothing that could be checked
            continue
        passed = [outcome.passed for outcome in outcomes if name in outcome.kernels]
        lacking = ", ".join(sorted(module.features - device.limits.features))
        kernels[name] = (
            ("pass" if all(passed) else "FAIL") if passed else f"needs {lacking}" if lacking else "not checked"
        )
    return {
        "vkaccel": version("vkaccel"),
        "platform": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "device": asdict(device.info),
        "limits": asdict(device.limits)
        | {"features": sorted(device.limits.features), "tuned": len(device.limits.tuned)},
        "memory": {domain: kind._asdict() for domain, kind in backend.allocator.domains.items()},
        "extensions": sorted(backend.context.adapter.extensions),
        "kernels": kernels,
        "failures": [asdict(outcome) for outcome in outcomes if not outcome.passed],
        "ceilings": ceilings._asdict(),
        "benchmarks": [measure(device, benchmark, ceilings, seconds) for benchmark in benchmarks(device)],
    }
