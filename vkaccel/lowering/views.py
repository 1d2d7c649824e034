"""Strided views of device memory. Layout operators only make new views, and kernels read through them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from vkaccel.plan.plan import Storage
from vkaccel.plan.sizes import Span, hint, is_multiple, is_static, same, sizes_of, span
from vkaccel.plan.specs import DType, Shape

Box: TypeAlias = tuple[Span, ...]


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def whole(shape: Shape) -> Box:
    return tuple(map(span, shape))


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
    def is_static(self) -> bool:
        return is_static(*self.shape, *self.strides, self.offset, self.storage.nbytes)

    @property
    def dense(self) -> bool:
        (flat,) = merged([self])
        return len(flat.shape) <= 1 and all(same(stride, 1) for stride in flat.strides)

    @property
    def fills_storage(self) -> bool:
        return self.dense and same(self.nbytes, self.storage.spec.nbytes)

    @property
    def ends_storage(self) -> bool:
        return self.dense and same((self.offset + self.size) * self.dtype.itemsize, self.storage.spec.nbytes)

    @property
    def pitches(self) -> Shape:
        """The strides, but 0 along an axis of one element, where the stride should not count against alignment."""
        return tuple(0 if same(size, 1) else stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def bounds(self) -> range:
        """From the first element that it holds to the last."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches) + 1)

    def part(self, box: Sequence[Span]) -> "View":
        """The spans may step, run backwards, or reach outside."""
        offset = self.offset + sum(each.start * stride for each, stride in zip(box, self.strides, strict=True))
        strides = tuple(each.step * stride for each, stride in zip(box, self.strides, strict=True))
        return View(self.storage, self.dtype, sizes_of(box), strides, offset)

    def along(self, axis: int, taken: Span) -> "View":
        box = list(whole(self.shape))
        box[axis] = taken
        return self.part(box)

    def transposed(self, axes: Sequence[int]) -> "View":
        """Axes that are left out stay at their first position."""
        return self._with(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def with_axis(self, axis: int, size: int = 1, stride: int = 0) -> "View":
        shape, strides = self.shape, self.strides
        return self._with((*shape[:axis], size, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]))

    def broadcast(self, shape: Shape) -> "View":
        added = len(shape) - len(self.shape)
        pairs = zip(self.shape, shape[added:], self.pitches, strict=True)
        return self._with(
            shape, (0,) * added + tuple(0 if same(own, 1) or own != full else x for own, full, x in pairs)
        )

    def reshaped(self, shape: Shape) -> "View | None":
        """None if no strides are known to do it."""
        assert math.prod(map(hint, shape)) == math.prod(map(hint, self.shape)), f"{self.shape} cannot become {shape}"
        (flat,) = merged([self])
        if len(flat.shape) <= 1:
            step = flat.strides[0] if flat.strides else 1
            return self._with(shape, tuple(stride * step for stride in dense_strides(shape)))
        stretches = list(zip(flat.shape, flat.strides, strict=True))
        left, stride, strides = 1, 1, []
        for size in reversed(shape):
            if same(left, 1) and not same(size, 1) and stretches:
                left, stride = stretches.pop()
            if not is_multiple(left, size):
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return None if stretches else self._with(shape, tuple(reversed(strides)))

    def _with(self, shape: Shape, strides: Shape) -> "View":
        return View(self.storage, self.dtype, shape, strides, self.offset)


def merged(views: Sequence[View], axes: int | None = None) -> list[View]:
    """The same elements over as few axes as all the views allow. Only the first `axes` are merged, if that is given."""
    shape = views[0].shape
    axes = len(shape) if axes is None else axes
    kept: list[int] = []
    sizes: list[int] = []

    def joins(view: View, axis: int) -> bool:
        outer, inner = view.strides[kept[-1]], view.strides[axis] * shape[axis]
        # The sizes between are 1, but one that only a guard shows to be so is still a factor of the outer stride.
        return same(outer, inner) or same(outer, inner * math.prod(shape[kept[-1] + 1 : axis]))

    for axis, size in enumerate(shape[:axes]):
        if same(size, 1):
            continue
        if kept and all(joins(view, axis) for view in views):
            kept[-1], sizes[-1] = axis, sizes[-1] * size
        else:
            kept.append(axis)
            sizes.append(size)
    kept += range(axes, len(shape))
    new_shape = (*sizes, *shape[axes:])
    return [View(v.storage, v.dtype, new_shape, tuple(v.strides[axis] for axis in kept), v.offset) for v in views]
