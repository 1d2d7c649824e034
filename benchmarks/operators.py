"""Workloads for each family of operators, on shapes that a seed draws. Images are NCHW, as the peers take them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SIZES = ("small", "large")


def random(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Case:
    family: str
    inputs: Callable  # the drawn sizes to the inputs' shapes
    tosa: Callable  # a builder and the operands to the result
    expected: Callable | None = None  # in NumPy
    onnx: tuple | None = None  # a kind, its attributes, and further inputs
    weights: Callable | None = None
    dtypes: tuple[str, ...] = ("FP32", "FP16", "INT8")


def windows(x, kernel, stride=1, pad=0, fill=0.0):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(x, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]


def bias(weights, features):
    return np.zeros(features, np.int32 if weights.dtype == np.int8 else weights.dtype)


def convolution(kernel, stride, inputs):
    pad = kernel // 2
    return Case(
        "convolution",
        inputs,
        lambda b, x, w: b.conv2d(x, w, bias(w, w.shape[0]), pad=[pad] * 4, stride=[stride] * 2),
        lambda x, w: np.einsum("nchwij,ocij->nohw", windows(x, kernel, stride, pad), w, optimize=True),
        ("Conv", {"kernel_shape": [kernel] * 2, "pads": [pad] * 4, "strides": [stride] * 2}, []),
        lambda s, x: (s.features, x[1], kernel, kernel),
    )


def doubled(x, axis):
    """Linear interpolation, with the corners aligned, to twice the size less one."""
    low, high = (np.take(x, (np.arange(2 * x.shape[axis] - 1) + up) // 2, axis) for up in (0, 1))
    return (low + high) / 2


def matrix(s):
    return [(s.rows, s.columns)]


def image(s):
    return [(1, s.channels, s.height, s.width)]


FLOATS, INT8 = ("FP32", "FP16"), ("INT8",)
POOL, ONNX_POOL = {"kernel": (3, 3), "stride": (2, 2)}, {"kernel_shape": [3, 3], "strides": [2, 2]}
CASES = {
    "ADD": Case(
        "elementwise", lambda s: matrix(s) * 2, lambda b, x, y: b.add(x, y), np.add, ("Add", {}, []), dtypes=FLOATS
    ),
    "MUL by a row": Case(
        "elementwise", lambda s: [*matrix(s), (1, s.columns)], lambda b, x, y: b.mul(x, y), np.multiply, ("Mul", {}, [])
    ),
    "CLAMP": Case(
        "elementwise",
        matrix,
        lambda b, x: b.clamp(x, min_val=0, max_val=6),
        lambda x: x.clip(0, 6),
        ("Clip", {}, [np.float32(0), np.float32(6)]),
    ),
    "CAST": Case(
        "elementwise", matrix, lambda b, x: b.cast(x, dtype=np.float16 if x.dtype == np.float32 else np.float32)
    ),
    "RESCALE": Case("elementwise", matrix, lambda b, x: b.rescale(x, 1518500250, 31, 3, -5), dtypes=INT8),
    "TANH": Case("transcendental", matrix, lambda b, x: b.tanh(x), np.tanh, ("Tanh", {}, []), dtypes=FLOATS),
    "SIN": Case("transcendental", matrix, lambda b, x: b.sin(x), np.sin, ("Sin", {}, []), dtypes=FLOATS),
    "TABLE": Case("transcendental", matrix, lambda b, x: b.table(x, np.arange(127, -129, -1)), dtypes=INT8),
    "TRANSPOSE": Case(
        "layout", matrix, lambda b, x: b.transpose(x, perms=(1, 0)), np.transpose, ("Transpose", {"perm": [1, 0]}, [])
    ),
    "SLICE": Case(
        "layout",
        matrix,
        lambda b, x: b.slice(x, (1, 3), np.subtract(x.shape, (2, 5))),
        lambda x: x[1:-1, 3:-2],
        ("Slice", {}, [[1, 3], [-1, -2], [0, 1]]),
    ),
    "PAD": Case("layout", matrix, lambda b, x: b.pad(x, (1, 1, 3, 2))),
    "CONCAT": Case(
        "layout",
        lambda s: [(s.rows, s.columns // 3), (s.rows, s.columns // 2)],
        lambda b, *x: b.concat(*x, axis=1),
        lambda *x: np.hstack(x),
        ("Concat", {"axis": 1}, []),
    ),
    "REVERSE": Case("layout", matrix, lambda b, x: b.reverse(x, axis=1)),
    "TILE": Case("layout", lambda s: [(s.rows // 2, s.columns // 3)], lambda b, x: b.tile(x, (2, 3))),
    "GATHER": Case(
        "layout",
        lambda s: [(1, s.rows, s.columns)],
        lambda b, x: b.gather(x, np.random.default_rng(0).permutation(x.shape[1])[None]),
    ),
    "REDUCE_SUM of rows": Case("reduction", matrix, lambda b, x: b.reduce_sum(x, axis=1), dtypes=FLOATS),
    "REDUCE_MAX of rows": Case(
        "reduction",
        matrix,
        lambda b, x: b.reduce_max(x, axis=1),
        lambda x: x.max(1, keepdims=True),
        ("ReduceMax", {"axes": [1]}, []),
    ),
    "REDUCE_MAX of columns": Case(
        "reduction",
        matrix,
        lambda b, x: b.reduce_max(x, axis=0),
        lambda x: x.max(0, keepdims=True),
        ("ReduceMax", {"axes": [0]}, []),
    ),
    "REDUCE_MAX of all": Case("reduction", lambda s: [(s.rows * s.columns,)], lambda b, x: b.reduce_max(x, axis=0)),
    "ARGMAX": Case("reduction", matrix, lambda b, x: b.argmax(x, axis=1)),
    "MATMUL": Case(
        "matmul",
        lambda s: [(1, s.rows // 3, s.columns // 3)],
        lambda b, x, w: b.matmul(x, w),
        weights=lambda s, x: (1, x[2], x[1]),
    ),
    "CONV2D 3x3": convolution(3, 1, image),
    "CONV2D 1x1": convolution(1, 1, image),
    "CONV2D 7x7/2": convolution(7, 2, lambda s: [(1, 3, 4 * s.height + 1, 4 * s.width + 1)]),
    "CONV3D 3x3x3": Case(
        "convolution",
        lambda s: [(1, 8, s.height // 3, s.width // 3, s.channels)],
        lambda b, x, w: b.conv3d(x, w, bias(w, w.shape[0]), pad=[1] * 6),
        weights=lambda s, x: (s.features, 3, 3, 3, s.channels),
    ),
    "TRANSPOSE_CONV2D 2x2/2": Case(
        "convolution",
        image,
        lambda b, x, w: b.transpose_conv2d(x, b.transpose(w, perms=(3, 1, 2, 0)), bias(w, w.shape[3]), stride=(2, 2)),
        lambda x, w: np.einsum("nchw,coij->nohiwj", x, w, optimize=True).reshape(1, w.shape[1], 2 * x.shape[2], -1),
        ("ConvTranspose", {"kernel_shape": [2, 2], "strides": [2, 2]}, []),
        lambda s, x: (s.channels, s.features, 2, 2),
    ),
    "DEPTHWISE_CONV2D 3x3": Case(
        "window",
        image,
        lambda b, x, w: b.depthwise_conv2d(x, b.transpose(w, perms=(1, 2, 0, 3)), bias(w, w.shape[0]), pad=[1] * 4),
        lambda x, w: np.einsum("nchwij,cij->nchw", windows(x, 3, pad=1), w[:, 0]),
        ("Conv", {"kernel_shape": [3, 3], "pads": [1] * 4, "group": None}, []),
        lambda s, x: (s.channels, 1, 3, 3),
    ),
    "MAX_POOL2D 3x3/2": Case(
        "window",
        image,
        lambda b, x: b.max_pool2d(x, **POOL),
        lambda x: windows(x, 3, 2).max((4, 5)),
        ("MaxPool", ONNX_POOL, []),
    ),
    "AVG_POOL2D 3x3/2": Case(
        "window",
        image,
        lambda b, x: b.avg_pool2d(x, **POOL),
        lambda x: windows(x, 3, 2).mean((4, 5)),
        ("AveragePool", ONNX_POOL, []),
    ),
    "RESIZE bilinear": Case(
        "resize",
        image,
        lambda b, x: b.resize(x, (2, 1, 2, 1), (0, 0), (0, 0), mode="BILINEAR"),
        lambda x: doubled(doubled(x, 2), 3),
        (
            "Resize",
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
            [np.float32([]), np.float32([]), None],
        ),
    ),
    "FFT2D": Case(
        "fft", lambda s: [(3, *[2 ** int(math.log2(s.rows / 4))] * 2)] * 2, lambda b, *x: b.fft2d(*x), dtypes=("FP32",)
    ),
}


class Operator:
    def __init__(self, case: str, size: str, seed: int) -> None:
        self.key, self._case = f"{case};{size};{seed}", CASES[case]
        draw, scale = np.random.default_rng(seed).integers, 1 if size == "large" else 1 / 50
        rows, columns = (int(draw(2200, 3400) * scale) for _ in range(2))
        height, width = (int(draw(90, 140) * scale**0.5) | 1 for _ in range(2))
        channels, features = (8 * int(draw(8, 20) * scale**0.4) for _ in range(2))
        sizes = SimpleNamespace(
            rows=rows, columns=columns, height=height, width=width, channels=channels, features=features
        )
        self._shapes = self._case.inputs(sizes)
        self._weights = self._case.weights and self._case.weights(sizes, self._shapes[0])

    @classmethod
    def from_key(cls, key: str) -> "Operator":
        case, size, seed = key.split(";")
        return cls(case, size, int(seed))

    def operands(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        inputs = {f"x{number}": random(number, *shape) for number, shape in enumerate(self._shapes)}
        return inputs, {"w": random(9, *self._weights)} if self._weights else {}

    def expected(self, **operands: np.ndarray) -> np.ndarray:
        return self._case.expected(*operands.values())

    def onnx_node(self) -> tuple[str, dict, list]:
        """None stands for the groups of a depthwise convolution, or for the result's shape."""
        kind, attributes, settings = self._case.onnx
        inputs, constants = self.operands()
        attributes = {name: self._shapes[0][1] if value is None else value for name, value in attributes.items()}
        return kind, attributes, [self.expected(**inputs, **constants).shape if x is None else x for x in settings]

    def tosa_layout(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if array.ndim == 4 else array

    def graph(self, dtype: np.dtype):
        import vkaccel

        builder, scale = vkaccel.GraphBuilder(), 20 if dtype == np.int8 else 1
        inputs, constants = (
            {name: (scale * self.tosa_layout(x)).astype(dtype) for name, x in group.items()}
            for group in self.operands()
        )
        operands = [
            *(builder.input(name, x.shape, dtype) for name, x in inputs.items()),
            *map(builder.constant, constants.values()),
        ]
        results = self._case.tosa(builder, *operands)
        return builder.build(*([results] if isinstance(results, vkaccel.TensorSpec) else results)), inputs

    def costs(self, graph) -> tuple[int, int]:
        """The floating-point operations of a matmul, or else 0; and the bytes that must be read and written."""
        nbytes = sum(spec.nbytes for spec in (*graph.inputs, *graph.outputs))
        if self._case.family not in ("matmul", "convolution"):
            return 0, nbytes
        (x,), (y,) = graph.inputs, graph.outputs
        positions = min(x.size // x.shape[-1], y.size // y.shape[-1])
        return 2 * positions * math.prod(self._weights), nbytes
