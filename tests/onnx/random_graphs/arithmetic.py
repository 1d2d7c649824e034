"""Steps that compute. None magnifies an error much, and only exact values reach a discontinuous operator."""

import numpy as np

from tests.onnx.random_graphs.draft import SYMBOLS, Value, step

ANY_RANK = range(5)


def partner(draft, x, dtype=None):
    """An operand that broadcasts to x: an earlier value, or an input that shares some of its sizes."""
    dtype = dtype or x.dtype
    earlier = [y for y in draft.values if (y.shape, y.dtype) == (x.shape, dtype) and y != x]
    if earlier and draft.choice(True, True, False):
        return draft.choice(*earlier)
    shape = x.shape[draft.choice(0, 0, 1) :]
    # The last option broadcasts on some runs and not on others.
    shape = [draft.choice(size, size, size, 1, f"{size} if d % 2 else 1") for size in shape]
    return draft.input(shape, dtype, "partner")


def epsilon(draft):
    """A small epsilon would magnify the errors in a row of nearly equal values."""
    return draft.choice(0.25, 1.0)


def parameter(draft, shape, role):
    if all(isinstance(size, int) for size in shape):
        return draft.weights(*shape, role=role)
    return draft.input(shape, role=role)


@step("f", ANY_RANK, weight=2)
def activation(draft, x):
    kind = draft.choice("Tanh", "Sigmoid", "Erf", "Softplus", "Gelu", "LeakyRelu", "Elu", "HardSigmoid")
    attributes = {}
    if kind == "Gelu":
        attributes["approximate"] = draft.choice("none", "tanh")
    if kind in ("LeakyRelu", "Elu", "HardSigmoid"):
        attributes["alpha"] = draft.choice(0.125, 0.5)
    return [x.computed(draft.op(kind, x, **attributes))]


@step("f", ANY_RANK)
def rectify(draft, x):
    kind, *bounds = draft.choice(["Relu"], ["Abs"], ["Neg"], ["Clip", -1.0, 0.5], ["Clip", None, 0.5])
    return [x.moved(draft.op(kind, x, *bounds))]


@step("f", ANY_RANK, weight=3)
def binary(draft, x):
    kind, y = draft.choice("Add", "Sub", "Mul", "Div", "Max", "Min"), partner(draft, x)
    if kind == "Div":
        return [x.computed(draft.op("Div", x, draft.op("Add", draft.op("Abs", y), 1.0)))]
    return [x.computed(draft.op(kind, *draft.choice((x, y), (y, x))))]


@step("f")
def scale_by_length(draft, x):
    length = draft.cast(draft.op("Add", draft.scalar_length(x, draft.axis(x)), 1), x.dtype)
    return [x.computed(draft.op("Div", x, draft.op("Sqrt", length)))]


@step("i", ANY_RANK, weight=2)
def integer_arithmetic(draft, x):
    kind = draft.choice("Add", "Sub", "Mul", "Max", "Div", "Mod")
    if kind not in ("Div", "Mod"):
        return [x.computed(draft.op(kind, x, partner(draft, x)))]
    attributes = {"fmod": draft.choice(0, 1)} if kind == "Mod" else {}
    count = draft.cast(draft.op("Add", draft.op("Size", x), 1), x.dtype)
    return [x.computed(draft.op(kind, x, draft.choice(x.dtype(3), x.dtype(-4), count), **attributes))]


@step("fi", ANY_RANK, exact=True)
def compare(draft, x):
    y = draft.choice(x.dtype(0), draft.input(x.shape[1:], x.dtype, "threshold"))
    return [Value(draft.op(draft.choice("Less", "Equal", "GreaterOrEqual"), x, y), x.shape, np.bool_, True)]


@step("fi", ANY_RANK, weight=2)
def where(draft, x):
    mask, y = partner(draft, x, np.bool_), partner(draft, x)
    chosen = draft.op("Where", mask, *draft.choice((x, y), (y, x)))
    return [x.moved(chosen)._replace(exact=x.exact and y.exact)]


@step(ranks=ANY_RANK, exact=True, weight=2)
def cast(draft, x):
    dtype = draft.choice(draft.float, np.int64, np.int32, np.bool_)
    source = x.name
    if x.kind == "i":
        source = draft.op("Mod", x, x.dtype(5), fmod=1)  # Floats stay small, and whole in FP16.
    if x.kind == "f":
        source = draft.choice(source, draft.op("Floor", x), draft.op("Round", x), draft.cast(x, np.float16))
    return [Value(draft.cast(source, dtype), x.shape, dtype, True)]


@step("fi", weight=3)
def reduce(draft, x):
    kinds = ["Sum", "Max", "Min"]
    if x.kind == "f":
        kinds += ["Mean", "L1", "L2", "LogSumExp"]
    kind, keep = draft.choice(*kinds), draft.choice(0, 1)
    axes = sorted({draft.axis(x) for _ in range(draft.choice(1, 1, 2))})
    if kind not in ("Sum", "L1", "L2"):
        draft.require_elements(*(x.shape[axis] for axis in axes))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    y = draft.op(f"Reduce{kind}", x, axes, keepdims=keep)
    return [x.moved(y, shape) if kind in ("Max", "Min") else x.computed(y, shape)]


@step("fi")
def cumulative_sum(draft, x):
    return [x.computed(draft.op("CumSum", x, draft.axis(x), exclusive=draft.choice(0, 1), reverse=draft.choice(0, 1)))]


@step("fi", exact=True)
def arg_extreme(draft, x):
    kind, axis, keep = draft.choice("ArgMax", "ArgMin"), draft.axis(x), draft.choice(0, 1)
    draft.require_elements(x.shape[axis])
    y = draft.op(kind, x, axis=axis, keepdims=keep, select_last_index=draft.choice(0, 1))
    return [Value(y, x.resized(axis, *[1] * keep), np.int64, True)]


@step("fi", exact=True)
def top_k(draft, x):
    axis, most = draft.axis(x), draft.choice(1, 3, 20)
    k = draft.op("Min", draft.length(x, axis), [most])
    values, indices = draft.op("TopK", x, k, axis=axis, largest=draft.choice(0, 1), results=2)
    y = x.moved(values, x.resized(axis, f"min({x.shape[axis]}, {most})"))
    return [Value(indices, y.shape, np.int64, True), y]


@step("f", weight=2)
def softmax(draft, x):
    kind, axis = draft.choice("Softmax", "LogSoftmax", "spelled out"), draft.axis(x)
    if kind != "spelled out":
        return [x.computed(draft.op(kind, x, axis=axis))]
    powers = draft.op("Exp", draft.op("Sub", x, draft.op("ReduceMax", x, [axis])))
    return [x.computed(draft.op("Div", powers, draft.op("ReduceSum", powers, [axis])))]


@step("f", weight=2)
def norm(draft, x):
    kind, axis = draft.choice("LayerNormalization", "RMSNormalization"), draft.choice(-1, -1, -min(x.rank, 2))
    draft.require_elements(*x.shape[axis:])
    parameters = [parameter(draft, x.shape[axis:], "gain")]
    if kind == "LayerNormalization" and draft.choice(False, True):
        parameters.append(parameter(draft, x.shape[axis:], "bias"))
    return [x.computed(draft.op(kind, x, *parameters, axis=axis, epsilon=epsilon(draft)))]


@step("f", (3, 4), image=True)
def channel_norm(draft, x):
    gain, bias, mean = (draft.weights(x.shape[1], role=role) for role in ("gain", "bias", "mean"))
    if draft.choice(False, True):
        return [x.computed(draft.op("BatchNormalization", x, gain, bias, mean, abs(mean), epsilon=epsilon(draft)))]
    draft.require_elements(*x.shape[2:])
    return [x.computed(draft.op("InstanceNormalization", x, gain, bias, epsilon=epsilon(draft)))]


@step("f", weight=3)
def spelled_out_norm(draft, x):
    kind, axes = draft.choice("layer", "rms", "l2"), [draft.choice(-1, -1, 0)]
    y = x
    if kind == "layer":
        y = draft.op("Sub", x, draft.op("ReduceMean", x, axes))
    if draft.choice(False, True):
        y = draft.op("Add", y, draft.input(x.shape, role="outliers", scale=500))  # Their squares overflow FP16.
    squares = draft.op(*draft.choice(("Pow", y, 2.0), ("Mul", y, y)))
    total = draft.op("ReduceSum" if kind == "l2" else "ReduceMean", squares, axes)
    root = draft.op("Sqrt", draft.op("Add", total, epsilon(draft)))
    y = draft.op(*draft.choice(("Div", y, root), ("Mul", y, draft.op("Reciprocal", root))))
    return [x.computed(draft.op("Mul", y, parameter(draft, x.shape[-1:], "gain")))]


@step("f", weight=4)
def matmul(draft, x):
    k, n = x.shape[-1], draft.choice(draft.size(), 5, 16)
    batch = draft.choice((), x.shape[:-2])
    if isinstance(k, int) and isinstance(n, int):
        weights = draft.weights(k, n, scale=max(k, 1) ** -0.5)
    elif draft.choice(False, True):
        weights = draft.input([*batch, k, n], role="weights", scale=0.25)
    else:
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        weights = draft.op("Transpose", draft.input([*batch, n, k], role="weights", scale=0.25), perm=order)
    y = draft.op("MatMul", x, weights)
    if draft.choice(False, True):
        y = draft.op("Add", y, parameter(draft, [n], "bias"))
    return [x.computed(y, [*x.shape[:-1], n])]


@step("f", (2,))
def gemm(draft, x):
    flip_a, flip_b, n = draft.choice(0, 1), draft.choice(0, 1), draft.size()
    m, k = reversed(x.shape) if flip_a else x.shape
    weights = draft.input([n, k] if flip_b else [k, n], role="weights", scale=0.25)
    factors = {"alpha": draft.choice(1.0, 0.5), "beta": draft.choice(1.0, 0.5)}
    y = draft.op("Gemm", x, weights, parameter(draft, [n], "bias"), transA=flip_a, transB=flip_b, **factors)
    return [x.computed(y, [m, n])]


@step("f", (2, 3, 4), weight=3)
def attention(draft, x):
    """The keys are a past and the present, or an input of their own."""
    *batch, queries, width = x.shape
    rows = x.rank - 2
    past = draft.input([*batch, draft.choice(*SYMBOLS), width], role="keys")
    keys = past
    if draft.choice(False, True):
        keys = x.moved(draft.op("Concat", past, x, axis=rows), [*batch, f"{past.shape[rows]} + {queries}", width])
    length = keys.shape[rows]
    draft.limit([*batch, queries, length])
    draft.require(f"{width} <= 65")  # Wider heads give scores so large that softmax magnifies their errors.
    flipped = draft.op("Transpose", keys, perm=[*range(rows), rows + 1, rows])
    scaling, factor = draft.choice(("Mul", 0.125), ("Div", 4.0))
    scores = draft.op(scaling, draft.op("MatMul", x, flipped), factor)
    weights = draft.op("Softmax", masked(draft, scores, x, keys), axis=-1)
    values = draft.input([*batch, length, draft.choice(width, 8)], role="values")
    return [x.computed(draft.op("MatMul", weights, values), [*batch, queries, values.shape[-1]])]


def masked(draft, scores, queries, keys):
    """Every row keeps its first key, since a bias would round away the scores of a row that keeps none."""
    rows = queries.rank - 2
    columns = draft.op("Range", 0, draft.scalar_length(keys, rows), 1)
    match draft.choice("none", "range", "trilu", "padding"):
        case "none":
            return scores
        case "range":
            positions = draft.op("Range", 0, draft.scalar_length(queries, rows), 1)
            kept = draft.op("LessOrEqual", columns, draft.op("Unsqueeze", positions, [1]))
        case "trilu":
            square = draft.vector(draft.length(queries, rows), draft.length(keys, rows))
            past = draft.op("Sub", draft.scalar_length(keys, rows), draft.scalar_length(queries, rows))
            kept = draft.op("Trilu", draft.op("Expand", True, square), draft.op("Max", past, 0), upper=0)
        case "padding":
            mask = draft.input([*queries.shape[:rows], 1, keys.shape[rows]], np.int64, "mask")
            kept = draft.op("Or", draft.op("Greater", mask, 0), draft.op("Equal", columns, 0))
    low = draft.choice(-1e4, -np.inf, float(np.finfo(draft.precision).min))
    if draft.choice(False, True):
        return draft.op("Where", kept, scores, low)
    return draft.op("Add", scores, draft.op("Where", kept, 0.0, low))
