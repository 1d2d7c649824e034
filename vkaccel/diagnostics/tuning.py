"""Finds, by measuring, the fastest way to run each matmul and each attention of a model."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vkaccel.diagnostics.profile import profile
from vkaccel.errors import DeviceLostError, Error, InputError
from vkaccel.files import replacing
from vkaccel.graph.dtypes import FLOATS
from vkaccel.native.cache_folder import tuned, tuning_file
from vkaccel.plan.limits import DeviceLimits
from vkaccel.plan.plan import Plan
from vkaccel.plan.specs import Array
from vkaccel.runtime.device import Device
from vkaccel.runtime.program import Program

# A candidate must beat the default by more than noise would.
_MARGIN = 0.95


class Finding(NamedTuple):
    site: str
    default: str
    winner: str
    seconds: dict[str, float | None]  # by candidate; None for one that failed or gave another result


def tune(
    device: Device,
    lower: Callable[[DeviceLimits], Plan],
    inputs: Mapping[str, Any],
    seconds: float,
    progress: Callable[[int, int], object],
) -> list[Finding]:
    """Each round runs the whole model with the next candidate at every site, for about `seconds`."""
    baseline = lower(replace(device.limits, tuned={}))
    sites = {site: names for site, (names, _) in baseline.choices.items() if len(names) > 1}
    expected, times = _results(device, baseline, inputs), {site: dict[str, float | None]() for site in sites}

    def attempt(picks: dict[str, str]) -> None:
        try:
            plan = lower(replace(device.limits, tuned=picks))
            right = all(map(_agrees, _results(device, plan, inputs), expected))
        except DeviceLostError:
            raise
        except Error:
            right = False
        if right:
            spent = Counter[object]()
            for dispatch, row in zip(plan.dispatches, profile(device, plan, inputs, seconds), strict=True):
                spent[dispatch.source] += row["seconds"]
            for site, name in picks.items():
                times[site][name] = min(
                    times[site].get(name) or np.inf, sum(map(spent.__getitem__, plan.choices[site][1]))
                )
        elif len(picks) == 1:
            ((site, name),) = picks.items()
            times[site][name] = None
        else:  # one of them is to blame
            for half in (0, 1):
                attempt(dict(list(picks.items())[half::2]))

    # The defaults run last as well as first, since a device's clocks rise as it works.
    rounds = [*range(max(map(len, sites.values()), default=0)), 0] if sites else []
    for done, number in enumerate(rounds):
        progress(done, len(rounds))
        attempt({site: names[number] for site, names in sites.items() if number < len(names)})
    return [Finding(site, names[0], _winner(times[site], names[0]), times[site]) for site, names in sites.items()]


def remember(device: Device, findings: list[Finding]) -> str:
    """For Devices that are opened from now on. Returns the file's path."""
    adapter = device._open_state().context.adapter
    path, winners = tuning_file(adapter), tuned(adapter) | {finding.site: finding.winner for finding in findings}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {str(path.parent)!r}: {error.strerror}; set VKACCEL_CACHE_DIR") from error
    with replacing(path) as file:
        file.write(json.dumps(winners, indent=1).encode())
    return str(path)


def _results(device: Device, plan: Plan, inputs: Mapping[str, Any]) -> list[Array]:
    """Outputs start as all ones in bits, so that one which is never written cannot pass."""
    with Program(device, plan) as program:
        out = {
            name: device.tensor(np.full((*shape, dtype.itemsize), 255, np.uint8).view(dtype)[..., 0])
            for name, shape, dtype in program.outputs
        }
        return [tensor.numpy() for tensor in program.submit(inputs, out).result().values()]


def _agrees(result: Array, expected: Array) -> bool:
    """Floats may differ by what another order of summing explains."""
    if expected.dtype not in FLOATS:
        return bool(np.array_equal(result, expected))
    share, result, expected = (
        {4: 1e-4, 2: 2e-2, 1: 0.25}[expected.itemsize],
        result.astype(float),
        expected.astype(float),
    )
    return bool(np.allclose(result, expected, 0, share * np.abs(expected[np.isfinite(expected)]).max(initial=0), True))


def _winner(times: Mapping[str, float | None], default: str) -> str:
    costs = {name: time * (_MARGIN if name == default else 1) for name, time in times.items() if time is not None}
    return min(costs, key=costs.__getitem__, default=default)
