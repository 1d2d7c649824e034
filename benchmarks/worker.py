"""Holds one runtime, ready with one workload, in a process of its own: worker.py RUNTIME WORKLOAD FOLDER.

It answers in lines of JSON: with its error against float64, then with a timing for each duration that it reads, and
when its input ends, with its error on other inputs. That catches a stale result. It comes last because ggml leaves
Vulkan for the CPU once its inputs change.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import runtimes
from benchmarks.operators import Operator
from benchmarks.workloads import WORKLOADS


def serve(runtime: str, workload, folder: Path, reply) -> None:
    inputs, constants = workload.operands()
    layout = workload.tosa_layout if runtime == "vkaccel" else lambda array: array
    run = getattr(runtimes, runtime)(workload, inputs, constants, folder)

    def error(feed) -> float:
        expected = layout(workload.expected(**{k: x.astype(np.float64) for k, x in (feed | constants).items()}))
        result = run({name: layout(x) for name, x in feed.items()}).reshape(expected.shape)
        return float(np.abs(result - expected).max() / np.abs(expected).max())

    reply(error=error(inputs))
    feed = {name: layout(x) for name, x in inputs.items()}
    for line in sys.stdin:
        run(feed)
        times, all_threads, own_thread = [], time.process_time(), time.thread_time()
        deadline = time.perf_counter() + float(line)
        while len(times) < 3 or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(feed)
            times.append(time.perf_counter() - start)
        own_share = (time.thread_time() - own_thread) / (time.process_time() - all_threads)
        reply(median=statistics.median(times), driver_share=1 - own_share)
    reply(error=error({name: np.roll(x, 1) for name, x in inputs.items()}))


def main(runtime: str, workload: str, folder: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # peers print to stdout

    def reply(**fields) -> None:
        print(json.dumps(fields), file=channel, flush=True)

    try:
        serve(runtime, WORKLOADS.get(workload) or Operator.from_key(workload), Path(folder), reply)
    except Exception as error:
        reply(failure=f"{type(error).__name__}: {error}"[:120])


if __name__ == "__main__":
    main(*sys.argv[1:])
