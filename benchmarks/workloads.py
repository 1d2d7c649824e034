"""The benchmark workloads. Each is described once, for vkaccel, for the peers and for the float64 check."""

from dataclasses import dataclass

import numpy as np

from benchmarks.operators import Operator, random


@dataclass(frozen=True)
class MatMul:
    m: int
    k: int
    n: int
    constant_weights: bool = False
    target: float | None = None  # how many times faster than the best peer it must be

    @property
    def name(self) -> str:
        return f"MATMUL {self.m}x{self.k}x{self.n}" + (", constant weights" if self.constant_weights else "")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    @property
    def bytes_read(self) -> int:
        return 4 * self.k * (self.m + self.n)

    def operands(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The inputs and the constants."""
        a, b = {"a": random(0, self.m, self.k)}, {"b": random(1, self.k, self.n)}
        return (a, b) if self.constant_weights else (a | b, {})

    def expected(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a @ b

    def onnx_node(self) -> tuple[str, dict, list]:
        """Its kind, its attributes, and the inputs that follow the operands."""
        return "MatMul", {}, []

    def graph(self, dtype: np.dtype):
        """For vkaccel, with its inputs."""
        import vkaccel

        builder = vkaccel.GraphBuilder()
        inputs, constants = ({name: x[None].astype(dtype) for name, x in group.items()} for group in self.operands())
        operands = [builder.input(name, x.shape, dtype) for name, x in inputs.items()]
        return builder.build(builder.matmul(*operands, *constants.values())), inputs

    def tosa_layout(self, array: np.ndarray) -> np.ndarray:
        return array[None]


class RoundTrip(Operator):
    """Peers optimize an IDENTITY away, so the smallest graph adds."""

    name, target, flops, bytes_read = "ADD of 8 elements", 2, 8, 64

    def operands(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        return {"a": random(0, 8), "b": random(1, 8)}, {}


WORKLOADS = {
    "tiny": RoundTrip("ADD", "small", 0),
    "256": MatMul(256, 256, 256, target=3),
    "1024": MatMul(1024, 1024, 1024, target=4),
    "odd": MatMul(1001, 997, 1003, target=4),
    "odd-wide": MatMul(333, 1531, 2047, target=4),
    "gemv": MatMul(1, 4096, 4096, constant_weights=True, target=1.5),
}
