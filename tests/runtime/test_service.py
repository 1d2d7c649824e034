"""What a service does: many threads and tasks, and Programs sent to other processes."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import vkaccel
from tests.onnx.test_loading import WEIGHTS, linear
from tests.support import identity_graph, matmul_graph, normal, run_python


def test_eight_threads_and_a_thousand_tasks_share_a_device(device):
    program = vkaccel.load(matmul_graph(1, 8, 16, 32), device=device, constants={"b": np.ones((1, 16, 32))})
    flexible, finished, progress = vkaccel.load(linear().SerializeToString(), device=device), [], []

    def thread(number):
        for turn in range(40):
            value, x = 100 * number + turn, normal(turn, 2 + turn % 3, 128)
            assert (program.run({"a": device.tensor(np.full((1, 8, 16), float(value)))})["y"] == 16 * value).all()
            np.testing.assert_allclose(flexible.run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)

    async def task(value):
        assert ((await program.run_async({"a": np.full((1, 8, 16), value)}))["y"] == 16 * value).all()
        finished.append(value)

    async def serve():
        tasks = asyncio.gather(*map(task, range(1000)))
        while not tasks.done():
            progress.append(len(finished))
            await asyncio.sleep(0)
        await tasks

    with ThreadPoolExecutor(8) as pool:
        threads = pool.map(thread, range(8))
        asyncio.run(serve())
        list(threads)
    # The loop came round at least once for every few jobs.
    assert len(finished) == 1000 and np.diff(progress).max() <= 8


def test_a_program_reopens_in_another_process(device, tmp_path):
    weights, x = normal(0, 1, 600, 600), normal(1, 1, 2, 600)  # too large to be kept in memory
    program = vkaccel.load(matmul_graph(1, 2, 600, 600), device=device, constants={"b": weights}, strict=True)
    weights[...] = 0
    (tmp_path / "sent").write_bytes(pickle.dumps((program, x, program.run({"a": x})["y"])))
    done = run_python(
        f"""
        import pickle
        with open({str(tmp_path / "sent")!r}, "rb") as file:
            program, x, y = pickle.load(file)
        assert y.any() and program.run({{"a": x}})["y"].tobytes() == y.tobytes()
        """
    )
    assert done.returncode == 0, done.stderr


def test_a_pickle_holds_the_model_and_not_its_path(device, tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    program, x = vkaccel.load(tmp_path / "m.onnx", device=device), normal(0, 3, 128)
    sent = pickle.dumps(program)
    for name in ("data", "m.onnx"):
        (tmp_path / name).unlink()
        with pytest.raises(vkaccel.InputError, match=f"{name}' has changed or gone"):
            pickle.dumps(program)
    for _ in range(2):
        np.testing.assert_allclose((again := pickle.loads(sent)).run({"x": x})["y"], x @ WEIGHTS, atol=1e-4)
        sent = pickle.dumps(again)


def test_what_cannot_be_pickled_says_so(device, monkeypatch):
    program = vkaccel.load(identity_graph(1), device=device)
    sent = pickle.dumps(program)
    program.close()
    for thing, message in ((device, "open one there"), (device.empty(1, bool), "numpy"), (program, "is closed")):
        with pytest.raises(vkaccel.InputError, match=message):
            pickle.dumps(thing)
    monkeypatch.setattr("vkaccel.runtime.load.VERSION", "9")
    with pytest.raises(vkaccel.UnsupportedError, match="pickled by vkaccel 0"):
        pickle.loads(sent)


def test_importing_loads_nothing_heavy_and_every_name_resolves():
    done = run_python(
        """
        import sys, vkaccel
        assert not {"numpy", "vulkan", "onnx"} & sys.modules.keys()
        from vkaccel import *
        """
    )
    assert done.returncode == 0, done.stderr
