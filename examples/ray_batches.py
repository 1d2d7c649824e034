"""Batch inference on Ray Data, with one device for each actor. It needs `pip install 'ray[data]'`."""

import numpy as np
import ray

import vkaccel

BATCH, ACTORS = 64, 2


class Predictor:
    def __init__(self, program):
        self.program = program  # unpickling has reopened it on this worker's default device

    def __call__(self, batch):
        count = len(batch["x"])
        y = self.program.run({"x": np.pad(batch["x"], [(0, BATCH - count), (0, 0)])[None]})["y"][0, :count]
        return {**batch, "y": y, "node": np.full(count, ray.get_runtime_context().get_node_id())}


def main(resources=None):
    """On a cluster, give each machine one unit of a custom resource, and pass it here."""
    random, builder = np.random.default_rng(0), vkaccel.GraphBuilder()
    weights, x = random.standard_normal((256, 10), np.float32), random.standard_normal((5000, 256), np.float32)
    program = vkaccel.load(builder.build(builder.matmul(builder.input("x", (1, BATCH, 256)), weights[None], name="y")))

    results = ray.data.from_numpy(np.array_split(x, 16)).map_batches(lambda batch: {"x": batch["data"]})
    rows = results.map_batches(
        Predictor,
        fn_constructor_args=[program],
        batch_size=BATCH,
        compute=ray.data.ActorPoolStrategy(size=ACTORS, max_tasks_in_flight_per_actor=1),
        num_cpus=0,
        resources=resources,
    ).take_all()
    x, y = (np.stack([row[name] for row in rows]) for name in "xy")
    np.testing.assert_allclose(y, x @ weights, atol=1e-3)
    print(f"{len(rows):,} rows are right")
    return rows


if __name__ == "__main__":
    main()
