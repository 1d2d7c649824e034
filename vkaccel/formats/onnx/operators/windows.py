"""How the kernel of a convolution or a pool moves over its input."""

from collections.abc import Sequence
from typing import NamedTuple

from vkaccel.formats.onnx.operators.registry import chosen
from vkaccel.formats.onnx.values import Value
from vkaccel.plan.sizes import ceil_div, maximum, minimum


class Window(NamedTuple):
    """Along one axis."""

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    rounds_up: bool = False

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def travel(self) -> int:
        """How far the window can move. It is negative if the window is larger than the padded input."""
        return self.before + self.size + self.after - self.span

    @property
    def outputs(self) -> int:
        if self.travel < 0:  # ONNX Runtime rounds toward zero, so a window less than a stride too large still counts
            return int(self.size > 0 and -self.travel < self.stride)
        count = (self.travel + (self.stride - 1) * self.rounds_up) // self.stride + 1
        # Rounding up must not add a window that starts in the padding after the input.
        starting_inside = ceil_div(self.before + self.size, self.stride)
        return maximum(count - 1, minimum(count, starting_inside)) if self.rounds_up else count

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input. It is negative if it stops short."""
        return (self.outputs - 1) * self.stride + self.span - self.before - self.size


def windows(
    x: Value,
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    ceil_mode: int = 0,
) -> list[Window]:
    kernel, ones, count = list(map(int, kernel)), [1] * len(kernel), len(kernel)
    if count != x.rank - 2 or not count or min(*kernel, *(strides or ones), *(dilations or ones)) < 1:
        raise ValueError(f"the kernel, {list(kernel)}, or its strides or dilations do not suit shape {list(x.shape)}")
    upper = chosen({"NOTSET": None, "VALID": None, "SAME_UPPER": True, "SAME_LOWER": False}, "auto_pad", auto_pad)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
    found = []
    for fields in zip(x.shape[2:], kernel, strides or ones, dilations or ones, pads[:count], pads[count:], strict=True):
        window = Window._make([*fields, bool(ceil_mode) and upper is None])
        if upper is not None:
            total = maximum(0, (window.size - 1) // window.stride * window.stride + window.span - window.size)
            before = total // 2 if upper else total - total // 2
            window = window._replace(before=before, after=total - before)
        found.append(window)
    return found


def as_image(x: Value, geometry: Sequence[Window]) -> tuple[Value, list[Window]]:
    """With its channels last, and two or more axes to slide along."""
    x = x.moveaxis(1, -1)
    return (x.reshape(x.shape[0], 1, *x.shape[1:]), [Window(1), *geometry]) if x.rank == 3 else (x, list(geometry))


def from_image(image: Value, rank: int) -> Value:
    return (image.reshape(image.shape[0], *image.shape[2:]) if rank == 3 else image).moveaxis(-1, 1)


def sliding(geometry: Sequence[Window]) -> dict[str, tuple[int, ...]]:
    """As attributes. Lowering takes the result's size as given, so a stride may leave some over."""
    return {
        "pad": tuple(count for window in geometry for count in (window.before, maximum(window.overhang, 0))),
        "stride": tuple(window.stride for window in geometry),
    }
