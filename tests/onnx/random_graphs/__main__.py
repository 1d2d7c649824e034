"""Compares seeded random ONNX graphs with ONNX Runtime, each at several shapes through one Program."""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import onnx

from tests.onnx.random_graphs.compare import outcome
from tests.onnx.random_graphs.generate import random_graph


def arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.onnx.random_graphs", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many graphs")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed of the first")
    parser.add_argument("--jobs", type=int, help="how many processes; by default, one for each core")
    parser.add_argument("--shapes", type=int, default=5, help="how many runs of each Program")
    parser.add_argument("--threads", type=int, default=1, help="how many threads share the runs of a Program")
    parser.add_argument("--verbose", action="store_true", help="print each failing model, and all its failing runs")
    return parser.parse_args()


def report(seed, failures, verbose):
    print(f"FAILED seed {seed}: {failures[0][1]}", flush=True)
    if verbose:
        draft = random_graph(seed)
        print(onnx.printer.to_text(draft.model(draft.outputs)))
        for shapes, problem in failures:
            print(f"{shapes}\n    {problem}", flush=True)


def main():
    given = arguments()
    os.environ.setdefault("VKACCEL_VALIDATE", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    seeds, total = range(given.first, given.first + given.count), Counter()
    check = partial(outcome, shapes=given.shapes, threads=given.threads)
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for seed, (counts, failures) in zip(seeds, pool.map(check, seeds), strict=True):
            total.update(counts, failed=int(bool(failures)))
            if failures:
                report(seed, failures, given.verbose)
    print(
        f"{len(seeds):,} graphs, {total['failed']:,} failed. {total['compared']:,} runs compared, "
        f"{total['empty']:,} of them with only empty outputs; ONNX Runtime refused {total['refused']:,} more."
    )
    sys.exit(total["failed"] > 0 or total["compared"] == 0)


main()
