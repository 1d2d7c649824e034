"""The benchmark workloads. Each is described once, for vkaccel, for the peers and for the float64 check."""

from dataclasses import dataclass

import numpy as np


def random(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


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

    def onnx_node(self) -> tuple[str, dict]:
        return "MatMul", {}

    def tosa(self, builder, a, b):
        return builder.matmul(a, b)

    def tosa_layout(self, array: np.ndarray) -> np.ndarray:
        return array[None]


WORKLOADS = {
    # The round trip: two inputs of four elements. Peers optimize an IDENTITY away, so they get no work from one.
    "tiny": MatMul(2, 2, 2, target=2),
    "256": MatMul(256, 256, 256, target=3),
    "1024": MatMul(1024, 1024, 1024, target=4),
    "odd": MatMul(1001, 997, 1003, target=4),
    "odd-wide": MatMul(333, 1531, 2047, target=4),
    "gemv": MatMul(1, 4096, 4096, constant_weights=True, target=1.5),
}
