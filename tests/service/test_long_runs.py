"""Long runs, and a Ray cluster. `make soak` runs these."""

import gc
import os
from pathlib import Path

import numpy as np

import vkaccel
from tests.onnx.test_loading import linear
from tests.support import run_python


def growth_in_mib(source, warm_up, turns):
    """In a process of its own, without the validation layer, which remembers much."""
    done = run_python(
        f"from tests.service.test_long_runs import *; measure({source}, {warm_up}, {turns})", 900, VKACCEL_VALIDATE="0"
    )
    assert done.returncode == 0, done.stderr
    print(f"{source}: {done.stdout.strip()} MiB")
    return float(done.stdout)


def measure(turns, warm_up, count):
    sizes = []
    for number in (warm_up, count):
        for _ in range(number):
            next(turns)
        gc.collect()
        sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    print(f"{(sizes[1] - sizes[0]) / 2**20:.2f}")


def runs():
    program, x = vkaccel.load(linear().SerializeToString()), np.ones((2, 128), np.float32)
    while True:
        yield program.run({"x": x})
        yield program.submit(
            {"x": program.device.tensor(x)}, out={"y": program.device.empty(x.shape, x.dtype)}
        ).result()


def loads():
    data = linear().SerializeToString()
    while True:
        with vkaccel.load(data) as program:
            yield program.run({"x": np.ones((2, 128), np.float32)})


def test_100_000_runs(selector):
    assert growth_in_mib("runs()", 1000, 100_000) < 5


def test_1000_cycles_of_load_and_close(selector):
    assert growth_in_mib("loads()", 50, 1000) < 5


def test_the_ray_example_on_two_workers(selector):
    done = run_python(
        """
        import runpy, ray
        from ray.cluster_utils import Cluster

        small = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**27, "num_gpus": 0}
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **small})
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, resources={"vulkan": 1}, **small)
            ray.init(cluster.address, _node_ip_address="127.0.0.1")
            rows = runpy.run_path("examples/ray_batches.py")["main"]({"vulkan": 1})
            assert len({row["node"] for row in rows}) == 2
        finally:
            ray.shutdown()
            cluster.shutdown()
        """,
        300,
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # which keeps Ray to the loopback address
        VKACCEL_VALIDATE="0",
    )
    assert done.returncode == 0, done.stderr[-3000:]
