"""Steps that move elements, most of them by arithmetic on shapes."""

import itertools

import numpy as np
from onnx import numpy_helper

from tests.onnx.random_graphs.draft import SYMBOLS, Value, product, step

END = 2**63 - 1


@step(ranks=(2, 3, 4), weight=2)
def transpose(draft, x):
    order = draft.choice(*itertools.permutations(range(x.rank)))
    return [x.moved(draft.op("Transpose", x, perm=order), [x.shape[axis] for axis in order])]


@step(ranks=(2, 3, 4))
def merge_axes(draft, x):
    axis = draft.choice(*range(x.rank - 1))
    before, after = x.shape[:axis], x.shape[axis + 2 :]
    lengths = draft.lengths(x)
    if draft.choice(False, True):
        draft.require_elements(*before, *after)
        lengths[axis : axis + 2] = [[-1]]
        y = draft.op("Reshape", x, draft.vector(*lengths))
    else:
        lengths[axis : axis + 2] = [draft.op("Mul", lengths[axis], lengths[axis + 1])]
        y = draft.op("Reshape", x, draft.vector(*lengths), allowzero=1)
    return [x.moved(y, [*before, product(x.shape[axis : axis + 2]), *after])]


@step(ranks=(1, 2, 3))
def pad_into_blocks(draft, x):
    axis, block = draft.axis(x), draft.choice(2, 3, 4)
    lengths = draft.lengths(x)
    missing = draft.op("Mod", draft.op("Neg", lengths[axis]), [block])
    padded = draft.op("Pad", x, draft.vector([0], missing), None, [axis])
    blocks = draft.op("Div", draft.length(padded, axis), [block])
    lengths[axis : axis + 1] = [blocks, [block]]
    y = draft.op("Reshape", padded, draft.vector(*lengths), allowzero=1)
    return [x.moved(y, x.resized(axis, f"ceil({x.shape[axis]} / {block})", block))]


@step(ranks=(0, 1, 2, 3))
def expand(draft, x):
    axis = draft.choice(*range(x.rank + 1))
    other = draft.input([draft.size()])
    target = draft.vector(*[[1]] * axis, draft.op("Shape", other), *[[1]] * (x.rank - axis))
    y = draft.op("Expand", draft.op("Unsqueeze", x, [axis]), target)
    return [x.moved(y, [*x.shape[:axis], *other.shape, *x.shape[axis:]])]


@step()
def tile(draft, x):
    axis, times = draft.axis(x), draft.choice(2, 3, *SYMBOLS[:2])
    repeats = [[1]] * x.rank
    repeats[axis] = draft.op("Shape", draft.input([times]))
    return [x.moved(draft.op("Tile", x, draft.vector(*repeats)), x.resized(axis, product([x.shape[axis], times])))]


@step(weight=2)
def slice_by_constants(draft, x):
    """Slice clamps its bounds, so its result's size has corners."""
    axis, stride = draft.axis(x), draft.choice(1, 1, 2, 3, -1, -2)
    if stride > 0:
        start, end = draft.choice(0, 1, 4, -1, -8), draft.choice(END, END, -1, 8, 16)
    else:
        start, end = -1, draft.choice(-END, -5, 0)
    size = f"len(range({x.shape[axis]})[{start}:{end}:{stride}])"
    return [x.moved(draft.op("Slice", x, [start], [end], [axis], [stride]), x.resized(axis, size))]


@step()
def slice_by_lengths(draft, x):
    axis, other = draft.axis(x), draft.input([draft.size()])
    whole = x.shape[axis]
    half = (draft.op("Div", draft.length(x, axis), [2]), f"{whole} // 2")
    bound, size = draft.choice(half, (draft.op("Shape", other), f"min({whole}, {other.shape[0]})"))
    start, end, size = draft.choice(([0], bound, size), (bound, [END], f"{whole} - {size}"))
    return [x.moved(draft.op("Slice", x, start, end, [axis]), x.resized(axis, size))]


@step(weight=2)
def append_to_past(draft, x):
    axis = draft.axis(x)
    past = draft.input(x.resized(axis, draft.size()), x.dtype, "past")
    parts = draft.choice([past, x], [x, past], [past, x, past])
    total = " + ".join(str(part.shape[axis]) for part in parts)
    return [x.moved(draft.op("Concat", *parts, axis=axis), x.resized(axis, total))]


@step()
def split(draft, x):
    axis = draft.axis(x)
    whole = x.shape[axis]
    draft.require(f"{whole} >= 2")
    if draft.choice(False, True):
        first = f"ceil({whole} / 2)"
        head, tail = draft.op("Split", x, axis=axis, num_outputs=2, results=2)
    else:
        first = draft.choice(1, 2)
        rest = draft.op("Sub", draft.length(x, axis), [first])
        head, tail = draft.op("Split", x, draft.vector([first], rest), axis=axis, results=2)
    return [x.moved(head, x.resized(axis, first)), x.moved(tail, x.resized(axis, f"{whole} - {first}"))]


@step("fi", weight=2)
def pad(draft, x):
    axis, mode = draft.axis(x), draft.choice("constant", "reflect", "edge", "wrap")
    before, after = draft.choice(0, 1, 3), draft.choice(0, 1, 2)
    if mode == "constant":
        before = draft.choice(before, -1)
        draft.require(f"{x.shape[axis]} + {before} >= 0")
    else:
        draft.require_elements(x.shape[axis])
    if mode == "reflect":
        draft.require(f"{x.shape[axis]} > {max(before, after)}")
    y = draft.op("Pad", x, [before, after], x.dtype(draft.choice(0, 2)), [axis], mode=mode)
    return [x.moved(y, x.resized(axis, f"{x.shape[axis]} + {before + after}"))]


@step(ranks=(2, 3, 4))
def trilu(draft, x):
    if x.dtype == np.int32:  # ONNX Runtime has no kernel for it.
        x = x._replace(name=draft.cast(x, np.int64), dtype=np.int64)
    excess = draft.op("Sub", draft.scalar_length(x, -1), draft.scalar_length(x, -2))
    return [x.moved(draft.op("Trilu", x, draft.choice(0, 1, -2, excess), upper=draft.choice(0, 1)))]


@step()
def positions(draft, x):
    axis, stride = draft.axis(x), draft.choice(1, 2, -1)
    past = draft.input([draft.size()])
    start = draft.scalar_length(past, 0)
    end = draft.op("Add" if stride > 0 else "Sub", start, draft.scalar_length(x, axis))
    y = Value("", (), np.int64, True)
    return [y.moved(draft.op("Range", start, end, stride), [f"ceil({x.shape[axis]} / {abs(stride)})"])]


@step("fi")
def append_constant(draft, x):
    axis, value = draft.axis(x), numpy_helper.from_array(np.array([draft.choice(0, 1, -2)], x.dtype))
    filled = draft.op("ConstantOfShape", draft.op("Shape", x), value=value)
    return [x.moved(draft.op("Concat", x, filled, axis=axis), x.resized(axis, f"2 * {x.shape[axis]}"))]


@step(ranks=(1, 2, 3), weight=2)
def gather(draft, x):
    axis = draft.axis(x)
    draft.require_elements(x.shape[axis])
    if draft.choice(False, False, True):
        return [x.moved(draft.op("Gather", x, draft.choice(0, -1), axis=axis), x.resized(axis))]
    ids = draft.input([draft.size() for _ in range(draft.choice(1, 2))], np.int64)
    length = draft.scalar_length(x, axis)
    indices = draft.op("Mod", ids, length)
    if draft.choice(False, True):
        indices = draft.op("Sub", indices, length)
    return [x.moved(draft.op("Gather", x, indices, axis=axis), x.resized(axis, *ids.shape))]


@step("i", ranks=(0, 1, 2, 3))
def embed(draft, x):
    rows, width = draft.choice(5, 32), draft.choice(3, 8)
    y = draft.op("Gather", draft.weights(rows, width), draft.op("Mod", x, x.dtype(rows)))
    return [Value(y, (*x.shape, width), draft.float, True)]


@step(ranks=(0, 1, 2, 3))
def view_as_output(draft, x):
    """Such an output can share its memory with an input or with another output."""
    identity = x.moved(draft.op("Identity", x))
    flat = x.moved(draft.op("Flatten", x, axis=0), [1, product(x.shape)])
    unsqueezed = x.moved(draft.op("Unsqueeze", x, [-1]), [*x.shape, 1])
    shape = Value(draft.op("Shape", x), (x.rank,), np.int64, True)
    draft.outputs += [draft.choice(x, identity), draft.choice(flat, unsqueezed, shape)]
    return []
