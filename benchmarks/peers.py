"""Times vkaccel beside its peers, each in a process of its own, from NumPy in to NumPy out."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

from benchmarks.cpu_workers import spread_workers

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
        self._process = stack.enter_context(
            subprocess.Popen(command, text=True, env=quiet, start_new_session=True, **pipes)
        )
        stack.callback(self._process.kill)
        self._check()
        spread_workers(self._process.pid)

    def finish(self) -> None:
        self._process.stdin.close()
        self._check()

    def _check(self) -> None:
        if not (error := self._answer()["error"]) < TOLERANCE:
            raise Disqualified(f"{self.runtime}'s result is off by {error:.1e}")

    def measure(self, seconds: float) -> dict[str, float]:
        with suppress(BrokenPipeError):  # the answer will say so
            os.write(self._process.stdin.fileno(), f"{seconds}\n".encode())
        return self._answer()

    def _answer(self) -> dict[str, float]:
        # A worker is stopped between its turns, because IREE keeps a core busy even when idle.
        self._process.send_signal(signal.SIGCONT)
        answer = json.loads(self._process.stdout.readline() or '{"failure": "it crashed"}')
        self._process.send_signal(signal.SIGSTOP)
        if "failure" in answer:
            raise Disqualified(f"{self.runtime}: {answer['failure']}")
        return answer


def compare(name: str, peers: list[str], options: argparse.Namespace, on_cpu: bool) -> dict[str, float]:
    """Median seconds by runtime. Those in the running take turns, so that a noisy machine treats them alike."""
    with ExitStack() as stack:
        ours, first_times = Worker(stack, sys.executable, "vkaccel", name), {}
        for runtime in peers:
            try:
                worker = Worker(stack, options.peers_python, runtime, name)
                first = worker.measure(options.seconds)
                # A CPU driver works on threads of its own, so a peer that keeps only the caller busy did not use it.
                if on_cpu and first["driver_share"] < 0.05:
                    raise Disqualified(f"{runtime} did not run on Vulkan")
                first_times[worker] = first["median"]
            except Disqualified as reason:
                print(f"  {name}: left out: {reason}", file=sys.stderr)
        workers = [ours, *(worker for worker, time in first_times.items() if time < 2 * min(first_times.values()))]
        rounds = [[worker.measure(options.seconds)["median"] for worker in workers] for _ in range(options.rounds)]
        for worker in workers:
            worker.finish()
    return {worker.runtime: statistics.median(times) for worker, *times in zip(workers, *rounds, strict=True)}
