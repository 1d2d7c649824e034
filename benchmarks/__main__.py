"""Times vkaccel beside the best Vulkan peer and against the device's ceilings, from NumPy in to NumPy out."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from rich.console import Console
from rich.table import Table

import vkaccel
from benchmarks.runtimes import PEERS
from benchmarks.workloads import WORKLOADS
from vkaccel.diagnostics.ceilings import Ceilings, measure_ceilings
from vkaccel.diagnostics.timing import duration

TOLERANCE = 1e-4


class Disqualified(Exception):
    pass


class Worker:
    def __init__(self, stack: ExitStack, python: str, runtime: str, workload: str) -> None:
        self.runtime = runtime
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        command = [python, "-m", "benchmarks.worker", runtime, workload, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # Idle BLAS threads spin, on the cores that a CPU driver needs.
        quiet = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, env=quiet, **pipes))
        stack.callback(self._process.kill)
        self._check()

    def finish(self) -> None:
        self._process.stdin.close()
        self._check()

    def _check(self) -> None:
        if not (error := self._answer()["error"]) < TOLERANCE:
            raise Disqualified(f"{self.runtime}'s result is off by {error:.1e}")

    def measure(self, seconds: float) -> dict[str, float]:
        print(seconds, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, float]:
        # A worker is stopped between its turns, because IREE keeps a core busy even when idle.
        self._process.send_signal(signal.SIGCONT)
        answer = json.loads(self._process.stdout.readline() or '{"failure": "it crashed"}')
        self._process.send_signal(signal.SIGSTOP)
        if "failure" in answer:
            raise Disqualified(answer["failure"])
        return answer


def compare(name: str, options: argparse.Namespace, on_cpu: bool) -> dict[str, float]:
    """Median seconds by runtime. Those in the running take turns, so that a noisy machine treats them alike."""
    with ExitStack() as stack:
        ours, first_times = Worker(stack, sys.executable, "vkaccel", name), {}
        for runtime in options.peers:
            try:
                worker = Worker(stack, options.peers_python, runtime, name)
                first = worker.measure(options.seconds)
                # A CPU driver works on threads of its own, so a peer that keeps only the caller busy did not use it.
                if on_cpu and first["driver_share"] < 0.05:
                    raise Disqualified("it did not run on Vulkan")
                first_times[worker] = first["median"]
            except Disqualified as reason:
                print(f"  {name}: {runtime} is left out: {reason}", file=sys.stderr)
        workers = [ours, *(worker for worker, time in first_times.items() if time < 2 * min(first_times.values()))]
        rounds = [[worker.measure(options.seconds)["median"] for worker in workers] for _ in range(options.rounds)]
        for worker in workers:
            worker.finish()
    return {worker.runtime: statistics.median(times) for worker, *times in zip(workers, *rounds, strict=True)}


def least_time(workload, ceilings: Ceilings) -> tuple[float, str]:
    return max(
        (workload.flops / ceilings.flops, "compute"),
        (workload.bytes_read / ceilings.read_rate, "reads"),
        (ceilings.round_trip, "round trip"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; the default is all")
    parser.add_argument("--peers-python", required=True, help="the Python that has benchmarks/requirements.txt")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each runtime in each round")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")

    with vkaccel.Device() as device:
        samples, results = [measure_ceilings(device)], {}
        for name in options.workloads or WORKLOADS:
            results[name] = compare(name, options, device.info.kind == "cpu")
        samples.append(measure_ceilings(device))
    flops, read_rates, round_trips = zip(*samples, strict=True)
    ceilings = Ceilings(max(flops), max(read_rates), min(round_trips))

    table = Table("Workload", "vkaccel", "GFLOP/s", "Share of ceiling", "Best peer", "Speed-up", "Target", box=None)
    for name, times in results.items():
        workload, ours = WORKLOADS[name], times.pop("vkaccel")
        floor, bound = least_time(workload, ceilings)
        cells = [workload.name, duration(ours), f"{workload.flops / ours / 1e9:.1f}", f"{floor / ours:.0%} ({bound})"]
        if times:
            peer = min(times, key=times.get)
            verdict = "met" if times[peer] / ours >= workload.target else "MISSED"
            cells += [
                f"{peer} {duration(times[peer])}",
                f"{times[peer] / ours:.1f}x",
                f"{workload.target:g}x {verdict}",
            ]
        table.add_row(*cells)
    console = Console(width=160, markup=False, highlight=False)
    console.print(f"{device.info.name}; {device.info.driver}")
    console.print(
        f"Ceilings: {ceilings.flops / 1e9:.0f} GFLOP/s, {ceilings.read_rate / 1e9:.1f} GB/s of reads, "
        f"{duration(ceilings.round_trip)} round trip"
    )
    console.print(table)


if __name__ == "__main__":
    main()
