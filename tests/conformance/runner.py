"""Runs the official TOSA conformance suite. It takes up where it stopped, and exits with 1 if any test fails."""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from itertools import groupby
from pathlib import Path

import vkaccel
from tests.conformance import suite
from tests.conformance.judge import judge
from tests.support import ROOT

SHARD = 30


def arguments(given):
    parser = argparse.ArgumentParser(prog="make conformance ARGS=", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only tests whose names match this expression")
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools" / "conformance")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--share", type=float, default=1, help="run a seeded share of the tests")
    parser.add_argument("--oversize", action="store_true", help="and every oversize test")
    parser.add_argument("--sample", action="store_true", help="run one test of each operator, dtype and ERROR_IF")
    parser.add_argument("--keep-data", action="store_true", help="keep inputs and expected results (32 GB) for reruns")
    return parser.parse_args(given)


def chosen(cases, options):
    cases = [case for case in cases if re.search(options.pattern, case.name)]
    draw = random.Random(0)
    if options.sample:
        draw.shuffle(cases)
        cases.sort(key=lambda case: (case.kind, case.oversize))
        return [next(group) for _, group in groupby(cases, key=lambda case: case.kind)]
    return [case for case in cases if draw.random() < options.share or (options.oversize and case.oversize)]


def fingerprint():
    """Results count only for the code, the driver and the settings that gave them."""
    digest = hashlib.sha256()
    for path in sorted(Path(vkaccel.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".spv"):
            digest.update(path.read_bytes())
    digest.update(repr((device().info, os.environ.get("VKACCEL_KERNELS"), os.environ.get("VKACCEL_VALIDATE"))).encode())
    return digest.hexdigest()[:16]


@cache
def device():
    return vkaccel.Device()


def run_shard(cases, folder, keep_data):
    outcomes = {}
    for case in cases:
        data = folder / "data" / case.name
        try:
            case.prepare(data)
            outcomes[case.name] = judge(case, data, device())
        except Exception as error:
            outcomes[case.name] = repr(error)
        if not keep_data:
            shutil.rmtree(data, ignore_errors=True)
    return outcomes


def run_all(cases, options):
    """Yields the outcomes shard by shard."""
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        shards = (cases[start : start + SHARD] for start in range(0, len(cases), SHARD))
        futures = [pool.submit(run_shard, shard, options.folder, options.keep_data) for shard in shards]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)


def main(given=None):
    options = arguments(given)
    suite.generate(options.folder / "tests", jobs=options.jobs)
    everything = suite.cases(options.folder / "tests")
    cases = chosen(everything, options)
    log = options.folder / f"results-{fingerprint()}.jsonl"
    log.touch()
    # A line without its end was being written when a run was killed.
    lines = [line for line in log.read_text().splitlines() if line.endswith("]")]
    passed = {name for name, problem in map(json.loads, lines) if problem is None}
    print(f"{len(cases):,} of {len(everything):,} tests on {device().info.name}; {device().info.driver}", flush=True)
    try:
        with log.open("a") as file:
            for outcomes in run_all([case for case in cases if case.name not in passed], options):
                file.write("".join(f"\n{json.dumps(outcome)}" for outcome in outcomes.items()))
                file.flush()
                for name, problem in outcomes.items():
                    passed.add(name) if problem is None else print(f"FAILED {name}: {problem}", flush=True)
                if sys.stderr.isatty():
                    print(f"{len(passed):,} passed", end="\r", file=sys.stderr)
    except BrokenProcessPool:
        print("A worker crashed. Run again with --jobs 1 to narrow it down.")
    count = sum(case.name in passed for case in cases)
    print(f"{count:,} of {len(cases):,} passed")
    return 0 if cases and count == len(cases) else 1
