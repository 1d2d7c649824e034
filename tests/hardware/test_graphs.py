from dataclasses import replace

import numpy as np
import pytest

import vkaccel
from tests.support import identity_graph, normal, run_guarded
from vkaccel.diagnostics import selftest
from vkaccel.diagnostics.ceilings import measure_ceilings
from vkaccel.lowering import lower
from vkaccel.passes import prepare
from vkaccel.spirv import modules


@pytest.mark.parametrize("shape", [(), (1,), (5,), (4096,), (3, 1367), (2, 1, 3, 1, 5, 7), (52_428_801,)], ids=str)
def test_identity_keeps_every_bit(device, shape):
    bits = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)
    result = run_guarded(device, lower(identity_graph(*shape), device.limits), {"x": bits.view(np.float32)})["y"]
    assert result.shape == shape
    assert np.array_equal(result.view(np.uint32), bits)


@pytest.mark.parametrize("budget", [{"max_workgroups": (3, 1, 1)}, {"max_buffer_range": 20_000}], ids=str)
def test_identity_split_by_made_up_budgets(device, budget):
    x = normal(0, 100_003)
    plan = lower(identity_graph(x.size), replace(device.limits, **budget))
    assert len(plan.dispatches) > 4
    assert np.array_equal(run_guarded(device, plan, {"x": x})["y"], x)


def random_graph(seed):
    """Shared intermediates, dead operators, and inputs and constants that are outputs too."""
    random, builder = np.random.default_rng(seed), vkaccel.GraphBuilder()
    values, inputs = {}, {}
    for number, shape in enumerate([(5, 12), (12, 5), (12, 12), (5, 5)] * 2):
        array = normal([seed, number], 2, *shape) / 3
        spec = builder.constant(array) if number % 3 == 0 else builder.input(f"x{number}", array.shape)
        values[spec] = array.astype(np.float64)
        inputs |= {} if number % 3 == 0 else {spec.name: array}

    def pick(specs):
        return specs[-1 - min(random.geometric(0.3) - 1, len(specs) - 1)]

    for _ in range(30):
        a = pick(list(values))
        if random.random() < 0.3:
            values[builder.identity(a)] = values[a]
        else:
            b = pick([spec for spec in list(values)[: random.choice([8, 99])] if spec.shape[1] == a.shape[2]])
            values[builder.matmul(a, b)] = values[a] @ values[b]
    specs = list(values)
    outputs = [specs[-1], specs[0], specs[1], *(specs[index] for index in random.integers(8, len(specs), 3))]
    return builder.build(*outputs), inputs, {spec.name: values[spec] for spec in outputs}


@pytest.mark.parametrize("max_allocation", [2**30, 2000])
@pytest.mark.parametrize("seed", range(5))
def test_random_graphs(device, limits, seed, max_allocation):
    graph, inputs, expected = random_graph(seed)
    results = run_guarded(device, lower(prepare(graph), replace(limits, max_allocation=max_allocation)), inputs)
    assert list(results) == list(expected)
    for name, result in results.items():
        np.testing.assert_allclose(result, expected[name], rtol=0, atol=1e-4 * np.abs(expected[name]).max())


@pytest.mark.large
def test_selftest_passes_and_covers_every_module_in_every_memory_domain(device):
    outcomes = list(selftest.selftest(device))
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    runnable = {name for name, module in modules().items() if module.features <= device.limits.features} - {"ceiling"}
    covered = {(kernel, outcome.memory) for outcome in outcomes for kernel in outcome.kernels}
    assert covered == {(name, memory) for name in runnable for memory in ("numpy", *device.memory_domains)}


def test_ceilings_are_measured(device):
    assert all(0 < figure < np.inf for figure in measure_ceilings(device, seconds=0))
