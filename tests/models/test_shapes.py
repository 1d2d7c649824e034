"""Published models at hundreds of random shapes, each through one Program."""

import gc

import numpy as np
import onnxruntime
import pytest

import vkaccel
from benchmarks.zoo import MODELS
from tests.support import anonymous_bytes

RUNS, CHECKED_EVERY = 500, 10


@pytest.mark.parametrize("name", MODELS)
def test_random_shapes_agree_and_leave_memory_level(own_device, name):
    path, random_inputs = MODELS[name]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle threads spin on the cores that lavapipe needs
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # or its own memory would grow
    program, session = vkaccel.load(path, device=own_device), onnxruntime.InferenceSession(path, options)
    random, worst, memory = np.random.default_rng(0), 0, []
    for number in range(1, RUNS + 1):
        results = program.run(inputs := random_inputs(random))
        if number % CHECKED_EVERY == 0:
            for result, expected in zip(results.values(), session.run(None, inputs), strict=True):
                largest = np.abs(expected).max(initial=1)  # the oracle rounds a sigmoid near 0 to a multiple of 2**-25
                np.testing.assert_allclose(result, expected, 0, 1e-4 * largest, strict=True)
                worst = max(worst, np.abs(result - expected).max() / largest)
        if number % 100 == 0:
            del results, inputs
            gc.collect()
            blocks = [x for blocks in own_device._open_state().allocator._blocks.values() for x in blocks]
            memory.append((anonymous_bytes() + sum(block.nbytes for block in blocks)) >> 20)
    plans = len(program._state.plans.recent)
    print(f"{name}: {plans} plans, worst error {worst:.1e}, MiB after each hundred runs {memory}")
    assert plans <= 8 and memory[-1] <= memory[1] + 64
