"""The ERROR_IF conditions and level 8K limits of TOSA's operators, and the shapes of their results."""

import math
from collections.abc import Sequence

from vkaccel.errors import InvalidGraphError
from vkaccel.graph import dtypes as t
from vkaccel.graph.ir import Graph
from vkaccel.graph.signatures import Call
from vkaccel.plan.sizes import broadcast_shapes, sizes_of
from vkaccel.plan.specs import Shape, TensorSpec

MAX_KERNEL = MAX_STRIDE = 8192
MAX_SCALE = 256
MAX_TENSOR_LIST = 64


def same(call: Call) -> Shape:
    return call.operands[0].shape


def broadcast(call: Call) -> Shape:
    specs = [spec for role, spec in zip(call.roles, call.operands, strict=True) if not role.constant]
    listed = " and ".join(map(str, specs))
    call.require(len({len(spec.shape) for spec in specs}) == 1, f"operands must have one rank, but are {listed}")
    try:
        return broadcast_shapes(*(spec.shape for spec in specs))
    except ValueError:
        raise InvalidGraphError(f"{call.operator}: each size must match or be 1, but operands are {listed}") from None


def clamp(call: Call) -> Shape:
    low, high = call["min_val"], call["max_val"]
    call.require(low <= high, f"min_val is {low} and max_val is {high}, but they must be numbers in order")
    return same(call)


def mul(call: Call) -> Shape:
    most = 63 if call.operands[0].dtype == t.INT32 else 0
    for shift in call.known("shift", 1):
        call.require(0 <= shift <= most, f"shift is {shift}, but must be from 0 to {most} for {call.operands[0].dtype}")
    return broadcast(call)


def negate(call: Call) -> Shape:
    _zero_points(call)
    return same(call)


def table(call: Call) -> Shape:
    call.known("table", 256 if call.operands[0].dtype == t.INT8 else 513)
    return same(call)


def rescale(call: Call) -> Shape:
    x, result = call.operands[0], call.operand("output_zp")
    call.require(not call["scale32"] or x.dtype != t.INT48, "scale32 cannot scale an INT48 input")
    call.require(call["scale32"] or call["rounding_mode"] != "DOUBLE_ROUND", "DOUBLE_ROUND needs scale32")
    call.require(not (call["input_unsigned"] and call["output_unsigned"]), "only one side may be unsigned")
    narrow = max(x.dtype.itemsize, result.dtype.itemsize) <= 2
    call.require(
        narrow or not (call["input_unsigned"] or call["output_unsigned"]), "unsigned needs 8 or 16 bits on both sides"
    )
    call.require(x.shape or not call["per_channel"], "per_channel needs an input of rank 1 or more")
    for side, dtype in (("input", x.dtype), ("output", result.dtype)):
        allowed = (0, -32768) if dtype == t.INT16 and call[f"{side}_unsigned"] else (0,)
        wanted = " or ".join(str(abs(value)) for value in allowed)
        for zero_point in call.known(f"{side}_zp", 1):
            call.require(
                dtype == t.INT8 or zero_point in allowed, f"{side}_zp is {zero_point}, but must be {wanted} for {dtype}"
            )
    channels = x.shape[-1] if call["per_channel"] else 1
    least = min(call.known("multiplier", channels), default=0)
    call.require(least >= 0, f"a multiplier is {least}, but none may be negative")
    for shift in set(call.known("shift", channels)):
        call.require(2 <= shift <= 62, f"a shift is {shift}, but each must be from 2 to 62")
    return x.shape


def matmul(call: Call) -> Shape:
    a, b = call.shape("a", 3), call.shape("b", 3)
    call.require(
        (a[0], a[2]) == b[:2],
        f"operands must be [batch, M, K] and [batch, K, N], but are {call.operands[0]} and {call.operands[1]}",
    )
    _zero_points(call)
    return (*a[:2], b[2])


def convolution(call: Call) -> Shape:
    rank = 5 if call.operator.kind == "CONV3D" else 4
    (batch, *sizes, channels), weight = call.shape("input", rank), call.shape("weight", rank)
    if call.operator.kind == "DEPTHWISE_CONV2D":
        *kernel, taken, multiplier = weight
        features = taken * multiplier
    else:
        features, *kernel, taken = weight
    call.require(taken == channels, f"input has {channels} channels, but weight {call.operand('weight')} takes {taken}")
    call.require(
        call.shape("bias", 1)[0] in (1, features),
        f"bias must have 1 or {features} values, but is {call.operand('bias')}",
    )
    if call.operator.kind == "TRANSPOSE_CONV2D":
        positions = _spread(call, sizes, kernel)
    else:
        positions = _slid(call, sizes, kernel, call.integers("dilation", rank - 2, 1, MAX_KERNEL))
    _zero_points(call)
    return (batch, *positions, features)


def pool(call: Call) -> Shape:
    batch, *sizes, channels = call.shape("input", 4)
    kernel = call.integers("kernel", 2, 1, MAX_KERNEL)
    positions = _slid(call, sizes, kernel, (1, 1))
    inside = all(pad < kernel[index // 2] for index, pad in enumerate(call["pad"]))
    call.require(inside, f"pad is {list(call['pad'])}, but must be smaller than the kernel, {list(kernel)}")
    _zero_points(call)
    return (batch, *positions, channels)


def _slid(call: Call, sizes: Sequence[int], kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """How many places a kernel takes along each axis."""
    pad, stride = (
        call.integers("pad", 2 * len(sizes), 0, MAX_KERNEL),
        call.integers("stride", len(sizes), 1, MAX_STRIDE),
    )
    positions = []
    for axis, (size, taps, gap, step) in enumerate(zip(sizes, kernel, dilation, stride, strict=True)):
        call.require(taps * gap <= MAX_KERNEL, f"the kernel spans {taps * gap}; TOSA allows at most {MAX_KERNEL}")
        travel = size + pad[2 * axis] + pad[2 * axis + 1] - (taps - 1) * gap - 1
        call.require(travel >= 0, f"the kernel is larger than the padded input along axis {axis + 1}")
        call.require(
            travel % step == 0,
            f"stride {step} leaves {travel % step} over along axis {axis + 1}; pad or slice the input",
        )
        positions.append(travel // step + 1)
    return positions


def _spread(call: Call, sizes: Sequence[int], kernel: Sequence[int]) -> list[int]:
    pad, stride = call.integers("out_pad", 4, -MAX_KERNEL, MAX_KERNEL), call.integers("stride", 2, 1, MAX_STRIDE)
    call.require(max(kernel) <= MAX_KERNEL, f"the kernel is {list(kernel)}; TOSA allows at most {MAX_KERNEL}")
    inside = all(cut > -kernel[index // 2] for index, cut in enumerate(pad))
    call.require(inside, f"out_pad is {list(pad)}, but must cut off less than the kernel, {list(kernel)}")
    return [(sizes[axis] - 1) * stride[axis] + pad[2 * axis] + pad[2 * axis + 1] + kernel[axis] for axis in (0, 1)]


def _zero_points(call: Call) -> None:
    for role in (role.name for role in call.roles if role.name.endswith("_zp")):
        spec = call.operand(role)
        for value in call.known(role, 1):
            call.require(
                value == 0 or spec.dtype == t.INT8 or spec.dtype.kind == "u",
                f"zero-point {spec.name!r} is {value}, but must be 0 for {spec.dtype}",
            )


def fft(call: Call) -> Shape:
    batch, height, width = shape = call.shape("input_real", 3)
    call.require(call.operands[-1].shape == shape, f"the parts differ: {call.operands[0]} and {call.operands[-1]}")
    fit = all(size.bit_count() == 1 and size <= MAX_KERNEL for size in (height, width))
    call.require(fit, f"height and width must be powers of two up to {MAX_KERNEL}, but are {height} and {width}")
    return shape if call.operator.kind == "FFT2D" else (batch, height, width // 2 + 1)


def resize(call: Call) -> Shape:
    batch, *sizes, channels = call.shape("input", 4)
    scale, offsets, borders = call.values("scale", 4), call.values("offset", 2), call.values("border", 2)
    positions = []
    for size, up, down, offset, border in zip(sizes, scale[::2], scale[1::2], offsets, borders, strict=True):
        call.require(0 < up <= 2048 and down > 0, f"scale is {scale}, but must be positive, with numerators up to 2048")
        call.require(
            down < 16 * up and up // down <= MAX_SCALE, f"scale {up}/{down} must be over 1/16 and at most {MAX_SCALE}"
        )
        call.require(-up <= offset < 16 * up, f"offset {offset} must be from {-up} to {16 * up - 1}")
        call.require(-16 * up <= border < up, f"border {border} must be from {-16 * up} to {up - 1}")
        travel = (size - 1) * up - offset + border
        call.require(travel % down == 0, f"scale {up}/{down} gives no whole size from {size}; change the border")
        positions.append(travel // down + 1)
    call.require(max(*sizes, *positions) < 16384, f"{sizes} becomes {positions}, but sizes must be under 16384")
    return (batch, *positions, channels)


def _axis(call: Call) -> int:
    axis: int = call["axis"]
    call.require(0 <= axis < len(same(call)), f"axis is {axis}, which {call.operands[0]} does not have")
    return axis


def _with(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _rank(call: Call) -> int:
    call.require(same(call), f"the operand must have rank 1 or more, but is {call.operands[0]}")
    return len(same(call))


def reduction(call: Call) -> Shape:
    return _with(same(call), _axis(call), 1)


def argmax(call: Call) -> Shape:
    return _with(same(call), _axis(call))


def reverse(call: Call) -> Shape:
    _axis(call)
    return same(call)


def concat(call: Call) -> Shape:
    call.require(
        0 < len(call.operands) <= MAX_TENSOR_LIST,
        f"takes 1 to {MAX_TENSOR_LIST} operands, but has {len(call.operands)}",
    )
    axis, first = _axis(call), call.operands[0]
    for spec in call.operands:
        alike = len(spec.shape) == len(first.shape) and _with(spec.shape, axis) == _with(first.shape, axis)
        call.require(alike, f"operands may differ only along axis {axis}, but are {first} and {spec}")
    return _with(first.shape, axis, sum(spec.shape[axis] for spec in call.operands))


def pad(call: Call) -> Shape:
    padding = call.values("padding", 2 * _rank(call))
    call.require(min(padding) >= 0, f"padding is {padding}, but must not be negative")
    call.known("pad_const", 1)
    return tuple(map(sum, zip(padding[::2], same(call), padding[1::2], strict=True)))


def reshape(call: Call) -> Shape:
    shape, x = call.values("shape"), call.operands[0]
    call.require(math.prod(shape) == x.size, f"shape {shape} does not have the {x.size} elements of {x}")
    return tuple(shape)


def slice_(call: Call) -> Shape:
    starts, sizes = call.values("start", _rank(call)), call.values("size", _rank(call))
    inside = all(0 <= start < start + size <= end for start, size, end in zip(starts, sizes, same(call), strict=True))
    call.require(inside, f"start {starts} and size {sizes} must select a part of {call.operands[0]}")
    return tuple(sizes)


def strided_slice(call: Call) -> Shape:
    return sizes_of(call["box"])


def bitcast(call: Call) -> Shape:
    return same(call)


def declared(call: Call) -> Shape:
    """No operand says what the shape is."""
    shape: Shape = call["result_shape"]
    return shape


def nothing(call: Call) -> list[TensorSpec]:
    return []


def top_k(call: Call) -> Shape:
    return call.shape("input", 2)[0], call["k"]


def tile(call: Call) -> Shape:
    return tuple(map(math.prod, zip(same(call), call.values("multiples", _rank(call)), strict=True)))


def transpose(call: Call) -> Shape:
    perms = list(call["perms"])
    call.require(
        sorted(perms) == list(range(_rank(call))),
        f"perms is {perms}, but must name each axis of {call.operands[0]} once",
    )
    return tuple(same(call)[axis] for axis in perms)


def gather(call: Call) -> Shape:
    values, indices = call.shape("values", 3), call.shape("indices", 2)
    call.require(values[0] == indices[0], f"the batches of {call.operands[0]} and {call.operands[1]} differ")
    return (*indices, values[2])


def scatter(call: Call) -> Shape:
    updates = gather(call)
    call.require(call.operands[2].shape == updates, f"input must have shape {list(updates)}, but is {call.operands[2]}")
    return same(call)


def cond_if(call: Call) -> list[TensorSpec]:
    condition, *operands = call.operands
    _require_condition(call, "condition", [condition])
    for branch in ("then_graph", "else_graph"):
        _require_alike(call, f"the inputs of {branch}", call[branch].inputs, operands)
    _require_alike(call, "the outputs of else_graph", call["else_graph"].outputs, call["then_graph"].outputs)
    return list(call["then_graph"].outputs)


def while_loop(call: Call) -> list[TensorSpec]:
    test: Graph = call["cond_graph"]
    _require_condition(call, "the output of cond_graph", test.outputs)
    _require_alike(call, "the inputs of cond_graph", test.inputs, call.operands)
    _require_alike(call, "the inputs of body_graph", call["body_graph"].inputs, call.operands)
    _require_alike(call, "the outputs of body_graph", call["body_graph"].outputs, call.operands)
    return list(call.operands)


def _require_condition(call: Call, what: str, specs: Sequence[TensorSpec]) -> None:
    holds = [(spec.size, spec.dtype) for spec in specs] == [(1, t.BOOL)]
    call.require(holds, f"{what} must be a single bool, but is {_listed(specs)}")


def _require_alike(call: Call, what: str, found: Sequence[TensorSpec], wanted: Sequence[TensorSpec]) -> None:
    call.require(len(found) <= MAX_TENSOR_LIST, f"{what} number {len(found)}; TOSA allows at most {MAX_TENSOR_LIST}")
    alike = [spec[1:] for spec in found] == [spec[1:] for spec in wanted]
    call.require(alike, f"{what} are {_listed(found)}, but must match {_listed(wanted)}")


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(map(str, specs)) or "nothing"


def variable_read(call: Call) -> list[TensorSpec]:
    name = call["name"]
    call.require(name in call.variables, f"there is no variable named {name!r}")
    return [TensorSpec(name, call.variables[name].shape, call.variables[name].dtype)]


def variable_write(call: Call) -> list[TensorSpec]:
    (variable,), (x,) = variable_read(call), call.operands
    call.require(x[1:] == variable[1:], f"variable {variable} cannot hold {x}")
    return []
