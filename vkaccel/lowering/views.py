"""Strided views of device memory. Layout operators only make new views, and kernels read through them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from vkaccel.graph.dtypes import DType, Shape
from vkaccel.lowering.plan import Storage

Box: TypeAlias = tuple[range, ...]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


class View(NamedTuple):
    storage: Storage
    dtype: DType
    shape: Shape
    strides: Shape  # in elements, as is the offset
    offset: int = 0

    @staticmethod
    def of(storage: Storage) -> "View":
        return View(storage, storage.spec.dtype, storage.spec.shape, dense_strides(storage.spec.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def dense(self) -> bool:
        return merged([self])[0].strides in ((), (1,))

    @property
    def fills_storage(self) -> bool:
        return self.dense and self.nbytes == self.storage.spec.nbytes

    @property
    def bounds(self) -> range:
        """From the first element that it holds to the last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches) + 1)

    def part(self, box: Sequence[range]) -> "View":
        """The ranges may step, run backwards, or reach outside."""
        offset = self.offset + sum(span.start * stride for span, stride in zip(box, self.strides, strict=True))
        strides = tuple(span.step * stride for span, stride in zip(box, self.strides, strict=True))
        return View(self.storage, self.dtype, tuple(map(len, box)), strides, offset)

    def along(self, axis: int, span: range) -> "View":
        box = list(whole(self.shape))
        box[axis] = span
        return self.part(box)

    def transposed(self, axes: Sequence[int]) -> "View":
        """Axes that are left out stay at their first position."""
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def with_axis(self, axis: int, size: int = 1, stride: int = 0) -> "View":
        shape, strides = ((*old[:axis], new, *old[axis:]) for old, new in ((self.shape, size), (self.strides, stride)))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> "View":
        strides = tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if no strides can do it."""
        (flat,) = merged([self])
        stretches = list(zip(flat.shape, flat.strides, strict=True))
        left, stride, strides = 1, 1, []
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = stretches.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def merged(views: Sequence[View], axes: int | None = None) -> list[View]:
    """The same elements over as few axes as all the views allow. Only the first `axes` are merged, if that is given."""
    shape = views[0].shape
    axes = len(shape) if axes is None else axes
    kept: list[int] = []
    sizes: list[int] = []
    for axis, size in enumerate(shape[:axes]):
        if size == 1:
            continue
        if kept and all(view.strides[kept[-1]] == view.strides[axis] * size for view in views):
            kept[-1], sizes[-1] = axis, sizes[-1] * size
        else:
            kept.append(axis)
            sizes.append(size)
    kept += range(axes, len(shape))
    new_shape = (*sizes, *shape[axes:])
    return [View(v.storage, v.dtype, new_shape, tuple(v.strides[axis] for axis in kept), v.offset) for v in views]
