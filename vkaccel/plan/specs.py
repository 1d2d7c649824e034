"""How every layer describes a tensor."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class TensorSpec(NamedTuple):
    name: str
    shape: Shape  # in the specs of a Program with symbolic dimensions, each has its name here
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype} {list(self.shape)})"
