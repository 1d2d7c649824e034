"""Runs one random graph at several shapes, in vkaccel and in ONNX Runtime.

ONNX Runtime rounds FP16 wherever it happens to have a kernel, so it runs an FP16 graph widened to FP32.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

import vkaccel
from tests.onnx.random_graphs.generate import random_graph, random_inputs, random_sizes, shape_at
from tests.onnx.validation import check_every_import
from vkaccel.native.instance import validation_messages

# Each is a share of the largest rounded value that an output is or comes from, since sums can cancel.
TOLERANCES = {np.float32: 2e-5, np.float16: 3e-3}
REFUSALS = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)


class Outcome(NamedTuple):
    counts: Counter
    failures: list  # Each is the shapes of a run's inputs, and what went wrong.


class Oracle:
    def __init__(self, seed):
        self.draft = random_graph(seed, widened=True)
        self.watched = list(dict.fromkeys([*self.draft.outputs, *self.draft.values]))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(self.draft.model(self.watched).SerializeToString(), options)

    def run(self, inputs, sizes):
        """The result of every step by name, or None if ONNX Runtime refuses these sizes."""
        widened = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in inputs.items()}
        try:
            arrays = self.session.run(None, widened)
        except REFUSALS:
            return None
        for y, array in zip(self.watched, arrays, strict=True):
            assert array.shape == shape_at(y, sizes), f"ONNX Runtime gives {y} the shape {array.shape} at {sizes}"
            assert np.isfinite(array).all(), f"ONNX Runtime's {y.name} is not finite at {sizes}"
        return {y.name: array for y, array in zip(self.watched, arrays, strict=True)}


def assert_agree(draft, results, expected):
    assert list(results) == [y.name for y in draft.outputs]
    for y in draft.outputs:
        result, wanted = results[y.name], expected[y.name].astype(y.dtype)
        if y.exact:
            np.testing.assert_array_equal(result, wanted, err_msg=y.name, strict=True)
            continue
        lineage = draft.lineage([y.name])
        rounded = [expected[x.name] for x in draft.values if x.name in lineage and not x.exact]
        largest = max(float(np.abs(array).max(initial=1)) for array in rounded)
        np.testing.assert_allclose(
            result, wanted, 0, TOLERANCES[draft.precision] * largest, err_msg=y.name, strict=True
        )


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def compare(seed, shapes=5, threads=1, device=None):
    draft, oracle = random_graph(seed), Oracle(seed)
    random = np.random.default_rng([seed, shapes])
    runs = []
    for sizes in random_sizes(draft, random, shapes):
        inputs = random_inputs(draft, random, sizes)
        if expected := oracle.run(inputs, sizes):
            runs.append((inputs, expected))

    def failure(run):
        inputs, expected = run
        try:
            assert_agree(draft, program.run(inputs), expected)
        except Exception as error:
            return {name: x.shape for name, x in inputs.items()}, described(error)
        return None

    model = draft.model(draft.outputs).SerializeToString()
    with vkaccel.load(model, device=device) as program, ThreadPoolExecutor(threads) as pool:
        failures = list(filter(None, pool.map(failure, runs)))
    empty = sum(not any(expected[y.name].size for y in draft.outputs) for _, expected in runs)
    return Outcome(Counter(compared=len(runs), empty=empty, refused=shapes - len(runs)), failures)


def outcome(seed, **options):
    """Compares one graph, with any error and any message from the validation layer among its failures."""
    check_every_import()
    validation_messages.clear()
    try:
        counts, failures = compare(seed, **options)
    except Exception as error:
        counts, failures = Counter(), [("before any run", described(error))]
    return Outcome(counts, failures + [("validation layer", message) for message in validation_messages])
