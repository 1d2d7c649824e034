"""The first of the graphs that `make onnx-graphs` compares with ONNX Runtime, and checks of that comparison."""

import numpy as np
import pytest

import vkaccel
from tests.onnx.random_graphs.compare import Oracle, compare
from tests.onnx.random_graphs.generate import random_inputs, random_sizes


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(device, seed):
    counts, failures = compare(seed, threads=1 + seed % 2, device=device)
    assert not failures
    assert counts["compared"] > counts["empty"]


def test_results_that_are_slightly_wrong_fail(device, monkeypatch):
    def skewed(program, inputs, run=vkaccel.Program.run):
        return {name: y * 1.001 if y.dtype == np.float32 else y for name, y in run(program, inputs).items()}

    monkeypatch.setattr(vkaccel.Program, "run", skewed)
    assert compare(0, device=device).failures


def test_graphs_that_depend_on_data_are_valid():
    """The oracle asserts that each value has the shape that the generator expects."""
    kinds = set()
    for seed in range(60):
        oracle, random = Oracle(seed), np.random.default_rng(seed)
        runs = random_sizes(oracle.draft, random, 3)
        results = [oracle.run(random_inputs(oracle.draft, random, sizes), sizes) for sizes in runs]
        assert any(results)
        kinds |= {node.op_type for node in oracle.draft.nodes}
    assert kinds >= {"If", "Loop", "Scan"}
