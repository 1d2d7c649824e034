"""ONNX's official node tests, through the standard back end: python -m tests.onnx.node_suite [PATTERN]

Each case must pass or raise UnsupportedError. Anything else fails the run, and so does passing fewer than --least.
"""

import argparse
import copy
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test import BackendTest
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import vkaccel
from tests.onnx.validation import check_every_import
from vkaccel import onnx_backend
from vkaccel.native.instance import validation_messages

# This case's data was rounded to FP16 at every step, which leaves it further from the truth than its tolerance. It is
# judged, with that same tolerance, by the operator that it spells out, in float64.
TOO_COARSE = {"test_attention_4d_causal_fp16_expanded": "test_attention_4d_causal_fp16"}


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        from onnx.backend.test.case.node import collect_testcases

        found = load_model_tests(kind="node")
        return {case.name: case for case in (found if found[0].model else collect_testcases(None))}


def as_arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def in_float64(case, inputs):
    feeds = {spec.name: x.astype(np.float64) for spec, x in zip(case.model.graph.input, inputs, strict=True)}
    return [y.astype(inputs[0].dtype) for y in ReferenceEvaluator(case.model).run(None, feeds)]


def with_symbolic_dimensions(model):
    model = copy.deepcopy(model)
    for number, spec in enumerate(model.graph.input):
        for axis, dimension in enumerate(spec.type.tensor_type.shape.dim):
            dimension.dim_param = f"size_{number}_{axis}"
    return model


def run(name, symbolic):
    case = cases()[name]
    prepared = onnx_backend.prepare(with_symbolic_dimensions(case.model) if symbolic else case.model)
    for inputs, expected in case.data_sets:
        expected = in_float64(cases()[TOO_COARSE[name]], as_arrays(inputs)) if name in TOO_COARSE else expected
        BackendTest.assert_similar_outputs(as_arrays(expected), prepared.run(as_arrays(inputs)), case.rtol, case.atol)


def outcome(name, symbolic=False):
    check_every_import()
    try:
        validation_messages.clear()
        run(name, symbolic)
        assert not validation_messages, validation_messages[0]
    except vkaccel.UnsupportedError as error:
        return "unsupported", str(error)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--least", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="run only every nth case")
    parser.add_argument("--symbolic", action="store_true", help="let every dimension of every input vary")
    parser.add_argument("--verbose", action="store_true", help="say why each case is unsupported")
    options = parser.parse_args()
    os.environ.setdefault("VKACCEL_VALIDATE", "1")
    names, counts = sorted(filter(re.compile(options.pattern).search, cases()))[:: options.every], Counter()
    check = partial(outcome, symbolic=options.symbolic)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, (verdict, detail) in zip(names, pool.map(check, names, chunksize=8), strict=True):
            counts[verdict] += 1
            if verdict == "FAILED" or (detail and options.verbose):
                print(verdict, name, detail, flush=True)
    print(f"onnx {onnx.__version__}: {len(names):,} cases, {', '.join(f'{n:,} {what}' for what, n in counts.items())}")
    sys.exit(counts["FAILED"] > 0 or counts["passed"] < options.least)


if __name__ == "__main__":
    main()
