import asyncio
import signal

import numpy as np
import pytest

import vkaccel
from tests import reference
from vkaccel.formats import read_model
from vkaccel.runtime.slot import RING_SLOTS

SCALAR, PAIR = ((), np.int32), ((2,), np.int32)


def subgraph(specs, body):
    builder = vkaccel.GraphBuilder()
    return builder.build(*body(builder, *(builder.input(f"in{number}", *spec) for number, spec in enumerate(specs))))


def collatz():
    """Counts the steps from n to 1. From 0 it never ends."""
    halve = subgraph([SCALAR], lambda b, n: [b.arithmetic_right_shift(n, 1)])
    triple = subgraph([SCALAR], lambda b, n: [b.add(b.mul(n, 3), 1)])
    test = subgraph([SCALAR] * 2, lambda b, n, _: [b.logical_not(b.equal(n, 1))])

    def turn(b, n, count):
        return *b.cond_if(b.equal(b.bitwise_and(n, 1), 0), n, then_graph=halve, else_graph=triple), b.add(count, 1)

    builder = vkaccel.GraphBuilder()
    loop = {"cond_graph": test, "body_graph": subgraph([SCALAR] * 2, turn), "name": ("one", "steps")}
    return builder.build(builder.while_loop(builder.input("n", *SCALAR), builder.constant(0, np.int32), **loop)[1])


def counter():
    builder = vkaccel.GraphBuilder()
    total = builder.variable("total", [10.0, 20.0])
    before = builder.variable_read(total, name="before")
    builder.variable_write(total, builder.add(before, builder.input("x", (2,))))
    return builder.build(before, builder.variable_read(total, name="after"))


def test_nested_control_flow_in_any_memory(any_memory_device):
    program = vkaccel.load(collatz(), device=any_memory_device)
    assert [program.run({"n": n})["steps"] for n in (1, 2, 27)] == [0, 1, 111]


def test_a_saved_loop_runs_here_and_in_the_reference_model(device, tmp_path):
    graph, inputs = collatz(), {"n": np.array(7, np.int32)}
    graph.save(tmp_path / "m.tosa")
    assert vkaccel.load(tmp_path / "m.tosa", device=device).run(inputs)["steps"] == 16
    assert reference.reference(graph, inputs, graph.outputs)["steps"] == 16


def test_a_body_may_swap_and_reverse_what_it_carries(device):
    specs, builder = [SCALAR, PAIR, PAIR], vkaccel.GraphBuilder()
    test = subgraph(specs, lambda b, left, *_: [b.greater(left, 0)])
    body = subgraph(specs, lambda b, left, x, y: [b.sub(left, 1), b.reverse(y, axis=0), x])
    operands = (builder.input(name, *spec) for name, spec in zip("nxy", specs, strict=True))
    program = vkaccel.load(
        builder.build(*builder.while_loop(*operands, cond_graph=test, body_graph=body)), device=device
    )
    assert [x.tolist() for x in program.run({"n": 3, "x": [1, 2], "y": [3, 4]}).values()] == [0, [3, 4], [2, 1]]


def test_steered_jobs_advance_in_done_and_await_and_do_not_disturb_each_other(device):
    program = vkaccel.load(collatz(), device=device)
    jobs = [program.submit({"n": n}) for n in (27, 97, 6, 7, 9, 3)]
    while not all([job.done() for job in jobs]):  # noqa: C419 (each call must be made)
        pass
    assert [job.result(0)["steps"] for job in jobs] == [111, 118, 8, 16, 19, 7]

    async def both():
        return await asyncio.gather(program.submit({"n": 27}), program.submit({"n": 97}))

    assert [outputs["steps"] for outputs in asyncio.run(both())] == [111, 118]


def test_the_next_user_of_an_out_tensor_sees_the_finished_loop(any_memory_device):
    program, steps = vkaccel.load(collatz(), device=any_memory_device), any_memory_device.tensor(np.int32(1))
    program.submit({"n": 9}, out={"steps": steps})
    assert program.run({"n": steps})["steps"] == 20  # from 19
    program.submit({"n": 27}, out={"steps": steps})
    assert steps.numpy() == 111


def test_an_endless_loop_times_out_or_is_cancelled_and_the_program_goes_on(device):
    program = vkaccel.load(collatz(), device=device)
    job = program.submit({"n": 0})
    with pytest.raises(TimeoutError):
        job.result(0.05)
    assert program.run({"n": 6})["steps"] == 8
    job.cancel()
    with pytest.raises(vkaccel.InputError, match="cancelled"):
        job.result()
    for _ in range(RING_SLOTS + 1):
        program.submit({"n": 0})  # and dropped
        with pytest.raises(TimeoutError):
            program.run({"n": 0}, timeout=0.01)
    assert program.run({"n": 6})["steps"] == 8


def test_an_endless_loop_is_interrupted(device):
    program, previous = (
        vkaccel.load(collatz(), device=device),
        signal.signal(signal.SIGALRM, signal.default_int_handler),
    )
    try:
        for delay in np.linspace(0.02, 0.03, RING_SLOTS + 1):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                program.run({"n": 0})
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert program.run({"n": 6})["steps"] == 8


def test_a_bad_index_ends_a_loop(device):
    specs, builder = [((1, 1), np.int32)], vkaccel.GraphBuilder()
    test = subgraph(specs, lambda b, at: [b.equal(at, at)])
    body = subgraph(specs, lambda b, at: [b.reshape(b.gather(b.constant([[[1], [2], [9]]], np.int32), at), (1, 1))])
    graph = builder.build(*builder.while_loop(builder.input("at", *specs[0]), cond_graph=test, body_graph=body))
    with pytest.raises(vkaccel.InputError, match="index 9"):
        vkaccel.load(graph, device=device).run({"at": [[0]]}, timeout=30)


def test_variables_persist_in_order_and_reset(any_memory_device):
    program, other = (vkaccel.load(counter(), device=any_memory_device) for _ in range(2))
    jobs = [program.submit({"x": [1, 2]}) for _ in range(6)]
    assert program.variables()["total"].tolist() == [16, 32]
    assert [(job.result()["before"][0], job.result()["after"][0]) for job in jobs] == [
        (n, n + 1) for n in range(10, 16)
    ]
    assert other.variables()["total"].tolist() == [10, 20]
    program.submit({"x": [5, 5]})
    program.reset_variables()
    assert program.run({"x": [1, 2]})["after"].tolist() == [11, 22]


def test_a_variable_written_in_a_branch_survives_saving(device, tmp_path):
    def bump(b):
        b.variable_write("count", b.add(b.variable_read(b.variable("count", 0.0)), 1))
        return []

    def keep(b):
        b.variable("count", 0.0)
        return []

    builder = vkaccel.GraphBuilder()
    builder.cond_if(builder.input("go", (), bool), then_graph=subgraph([], bump), else_graph=subgraph([], keep))
    builder.build(builder.variable_read("count", name="count")).save(tmp_path / "m.tosa")
    program = vkaccel.load(tmp_path / "m.tosa", device=device)
    jobs = [program.submit({"go": go}) for go in (True, False, True)]
    assert [job.result()["count"] for job in reversed(jobs)] == [2, 1, 1]


def test_the_lstm_example_keeps_its_state(device):
    folder = reference.tool("assets/reference_model/examples/test_lstm_stateful_13x21x3_f32")
    (path,) = folder.glob("*/*.tosa")
    program, inputs = vkaccel.load(path, device=device), {"TosaInput_0": np.load(folder / "placeholder_0.npy")}
    (first,), (second,) = (program.run(inputs).values() for _ in range(2))
    np.testing.assert_allclose(first, np.load(folder / "tflite_result.npy"), atol=1e-5)
    assert not np.array_equal(first, second)
    program.reset_variables()
    assert np.array_equal(*program.run(inputs).values(), first)
    assert len(read_model(path).variables) == 2


def test_an_endless_job_does_not_defeat_later_timeouts_and_a_cancelled_await_stops_it(device):
    program, steps = vkaccel.load(collatz(), device=device), device.tensor(np.int32(1))
    job = program.submit({"n": 0}, out={"steps": steps})
    with pytest.raises(TimeoutError, match="an earlier job"):
        program.run({"n": steps}, timeout=0.02)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(job, 0.02))
    with pytest.raises(vkaccel.InputError, match="cancelled"):
        job.result(30)
