"""The TOSA reference model, as an oracle."""

import importlib.util
import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from vkaccel.graph import dtypes


def tool(relative):
    """A file inside tosa-tools. Its programs start far sooner than the scripts that wrap them."""
    package = importlib.util.find_spec("tosa_tools") or pytest.skip("tosa-tools is not installed")
    return Path(package.submodule_search_locations[0]) / relative


def run_reference_model(description, precise=False):
    command = [tool("bin/tosa_reference_model"), "--operator_fbs", tool("bin/tosa.fbs"), "--test_desc", description]
    command += ["--tosa_level", "EIGHTK", f"--precise_mode={int(precise)}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        raise RuntimeError(f"the reference model ended with {done.returncode}: {(done.stderr + done.stdout)[-1000:]}")


def save(path, array):
    """In the dtypes that TOSA's tools expect."""
    if array.dtype == dtypes.INT4:
        array = array.astype(np.int8)
    np.save(path, array.view(np.uint8) if array.dtype == dtypes.FP8E5M2 else array)


def load(path, dtype):
    array = np.load(path)
    if array.dtype.kind == "V" or (dtype == dtypes.FP8E5M2 and array.itemsize == 1):
        return array.view(dtype)
    return array.astype(dtype) if dtype == dtypes.INT4 else array


def reference(model, inputs, outputs, precise=False):
    """The reference model's results for a Graph or a file. `precise` gives floats in float64."""
    # It writes no results at all if one of them is an input.
    computed = [spec for spec in outputs if spec.name not in inputs]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if isinstance(model, Path):
            # It crashes unless the first block is named "main", and the corpus names it "entry".
            (folder / "model.tosa").write_bytes(model.read_bytes().replace(b"\5\0\0\0entry", b"\4\0\0\0main\0"))
        else:
            replace(model, outputs=tuple(computed)).save(folder / "model.tosa")
        for index, values in enumerate(inputs.values()):
            save(folder / f"in{index}.npy", values)
        description = {
            "tosa_file": "model.tosa",
            "ifm_name": list(inputs),
            "ifm_file": [f"in{index}.npy" for index in range(len(inputs))],
            "ofm_name": [spec.name for spec in computed],
            "ofm_file": [f"out{index}.npy" for index in range(len(computed))],
        }
        (folder / "desc.json").write_text(json.dumps(description))
        run_reference_model(folder / "desc.json", precise)
        results = {spec.name: load(folder / f"out{index}.npy", spec.dtype) for index, spec in enumerate(computed)}
    return {spec.name: (results | inputs)[spec.name].reshape(spec.shape) for spec in outputs}


def assert_agrees(results, model, inputs, outputs):
    """Integers exactly; floats within a few roundings of the largest value, against float64."""
    for name, expected in reference(model, inputs, outputs, precise=True).items():
        result = results[name]
        if result.dtype not in dtypes.FLOATS:
            np.testing.assert_array_equal(result, expected, name)
            continue
        info = ml_dtypes.finfo(result.dtype)
        tolerance = 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0) + float(info.smallest_subnormal)
        expected = np.where(np.abs(expected) > float(info.max), np.copysign(np.inf, expected), expected)
        np.testing.assert_allclose(result.astype(np.float64), expected, float(info.eps), tolerance, err_msg=name)
