"""Seeded uses of each family of operators: random shapes and attributes, on operands that lie at random strides."""

import numpy as np

import vkaccel
from vkaccel.graph import dtypes as t
from vkaccel.graph.rules import RULES


def random_values(random, shape, dtype, positive=False):
    if dtype in t.FLOATS:
        values = random.standard_normal(shape)
        return np.asarray(np.abs(values) + 0.1 if positive else values).astype(dtype)
    most = {t.BOOL: 2, t.INT4: 8, t.INT8: 128, t.INT16: 2**15}.get(dtype, 2**20)
    return np.asarray(random.integers(0 if positive or dtype == t.BOOL else 1 - most, most, shape)).astype(dtype)


class Draw:
    def __init__(self, seed):
        self.random, self.builder, self.inputs = np.random.default_rng(seed), vkaccel.GraphBuilder(), {}

    def between(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def choice(self, options):
        return options[self.between(0, len(options) - 1)]

    def size(self, most):
        size = int(np.exp(self.random.uniform(0, np.log(most + 1))))
        return -(-size // 8) * 8 if size > 4 and self.between(0, 2) == 0 else size

    def shape(self, least_rank=1, elements=20_000):
        sizes = []
        for _ in range(self.between(least_rank, 6)):
            sizes.append(self.size(min(300, max(1, elements // int(np.prod(sizes))))))
        return tuple(self.random.permutation(sizes).astype(int).tolist())

    def typing(self, kind):
        return self.choice(RULES[kind].typings)

    def input(self, values):
        self.inputs[f"x{len(self.inputs)}"] = values
        return self.builder.input(f"x{len(self.inputs) - 1}", values.shape, values.dtype)

    def tensor(self, shape, dtype, positive=False):
        """An input, a constant, or a view of one."""
        way = self.between(0, 5) if shape and dtype not in (t.INT4, t.INT48) else self.between(0, 1)
        if way == 2:
            return self.builder.reverse(self.tensor(shape, dtype, positive), axis=self.between(0, len(shape) - 1))
        if way == 3:
            order = self.random.permutation(len(shape))
            return self.builder.transpose(
                self.tensor(tuple(shape[i] for i in order), dtype, positive), perms=order.argsort()
            )
        if way == 4:
            start = self.between(0, 1, len(shape))
            return self.builder.slice(
                self.input(random_values(self.random, np.add(shape, start), dtype, positive)), start, shape
            )
        values = random_values(self.random, shape, dtype, positive)
        return self.builder.constant(values) if way == 1 and self.inputs else self.input(values)

    def zero_point(self, dtype):
        return self.between(-128, 127) if dtype == t.INT8 else 0

    def nan_mode(self):
        return self.choice(["PROPAGATE", "IGNORE"])

    def sliding(self, axes, pool=False):
        """An input's sizes, a kernel, and the attributes that go with them."""
        kernel, stride = self.between(1, 4, axes), self.between(1, 3, axes)
        dilation = [1] * axes if pool else [self.choice([1, 1, 2]) for _ in range(axes)]
        pad = [self.between(0, kernel[index // 2] - 1 if pool else 3) for index in range(2 * axes)]
        sizes = []
        for axis in range(axes):
            size = (
                self.size(60 // axes**2) * stride[axis]
                + (kernel[axis] - 1) * dilation[axis]
                + 1
                - sum(pad[2 * axis :][:2])
            )
            sizes.append(size if size > 0 else size % stride[axis] + stride[axis])
        return sizes, kernel, {"pad": pad, "stride": stride} | ({"kernel": kernel} if pool else {"dilation": dilation})


def elementwise(d):
    kind = d.choice(["ADD", "SUB", "MUL", "MAXIMUM", "GREATER", "BITWISE_XOR", "LOGICAL_AND", "SELECT", "CAST", "ABS"])
    typing, shape = d.typing(kind), d.shape(least_rank=0)
    roles = [role for role in RULES[kind].roles if not role.constant]
    dtypes = [t.BOOL if role.type == "bool" else typing["T"] for role in roles]
    operands = [d.tensor(tuple(d.choice([size, size, 1]) for size in shape), dtype) for dtype in dtypes]
    return d.builder.operator(kind, *operands, dtype=typing.get("R"))


def quantized(d):
    x = d.tensor(d.shape(), d.choice([t.INT8, t.INT16]))
    if d.between(0, 2) == 0:
        return d.builder.table(x, random_values(d.random, 256 if x.dtype == t.INT8 else 513, x.dtype) // 2)
    channels, result = d.choice([1, x.shape[-1]]), d.choice([t.INT8, t.INT16, t.INT32])
    scale = d.between(2**29, 2**31 - 1, channels), d.between(28, 36, channels)
    options = {
        "per_channel": channels > 1,
        "rounding_mode": d.choice(["SINGLE_ROUND", "DOUBLE_ROUND"]),
        "dtype": result,
    }
    return d.builder.rescale(x, *scale, d.zero_point(x.dtype), d.zero_point(result), **options)


def layout(d):
    b, dtype = d.builder, d.typing("PAD")["T"]
    x = d.tensor(d.shape(elements=5000), dtype)
    rank, axis = len(x.shape), d.between(0, len(x.shape) - 1)
    match d.between(0, 4):
        case 0:
            return b.pad(x, [d.choice([0, 0, 1, 3]) for _ in range(2 * rank)], np.ones(1, dtype))
        case 1:
            other = d.tensor((*x.shape[:axis], d.size(9), *x.shape[axis + 1 :]), dtype)
            return b.concat(x, other, x, axis=axis)
        case 2:
            return b.tile(x, d.between(1, 2, rank))
        case 3:
            return b.reshape(x, d.random.permutation(x.shape))
    return b.transpose(
        d.tensor((d.size(3), d.between(16, 90), d.between(16, 90)), dtype),
        perms=d.choice([(0, 2, 1), (2, 0, 1), (2, 1, 0)]),
    )


def indexed(d):
    dtype, (batch, rows, channels) = d.typing("GATHER")["T"], (d.size(3), d.size(200), d.size(70))
    values, count = d.tensor((batch, rows, channels), dtype), d.between(1, rows)
    indices = d.input(np.stack([d.random.permutation(rows)[:count] for _ in range(batch)]).astype(np.int32))
    return (
        d.builder.scatter(values, indices, d.tensor((batch, count, channels), dtype))
        if d.between(0, 1)
        else d.builder.gather(values, indices)
    )


def reduction(d):
    kind, shape = (
        d.choice(["REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "ARGMAX"]),
        d.choice([d.shape(), (d.size(3), d.between(300, 2000), d.size(3))]),
    )
    return d.builder.operator(
        kind, d.tensor(shape, d.typing(kind)["T"]), axis=d.choice([int(np.argmax(shape)), d.between(0, len(shape) - 1)])
    )


def matmul(d):
    typing, (batch, m, k, n) = d.typing("MATMUL"), (d.size(3), d.size(150), d.size(150), d.size(150))
    a, b = d.tensor((batch, m, k), typing["T"]), d.tensor((batch, k, n), typing["T"])
    return d.builder.matmul(a, b, d.zero_point(a.dtype), d.zero_point(a.dtype), dtype=typing["R"])


def convolution(d, kind=None):
    kind = kind or d.choice(["CONV2D", "CONV2D", "CONV3D", "TRANSPOSE_CONV2D"])
    typing, (sizes, kernel, attributes) = d.typing(kind), d.sliding(3 if kind == "CONV3D" else 2)
    channels, features = d.size(24), d.size(70)
    weights = (features, *kernel, channels)
    if kind == "DEPTHWISE_CONV2D":
        weights = (*kernel, channels, d.choice([1, 1, 3]))
        features = channels * weights[3]
    elif kind == "TRANSPOSE_CONV2D":
        attributes = {
            "stride": attributes["stride"],
            "out_pad": [d.between(-((kernel[i // 2] - 1) // 2), 2) for i in range(4)],
        }
    x, w = d.tensor((d.size(2), *sizes, channels), typing["T"]), d.tensor(weights, typing["W"])
    bias = d.tensor((d.choice([1, features, features]),), typing["R"])
    return d.builder.operator(kind, x, w, bias, d.zero_point(x.dtype), d.zero_point(w.dtype), **attributes)


def depthwise(d):
    return convolution(d, "DEPTHWISE_CONV2D")


def pool(d):
    dtype, (sizes, _, attributes) = d.typing("MAX_POOL2D")["T"], d.sliding(2, pool=True)
    x = d.tensor((d.size(2), *sizes, d.size(40)), dtype)
    attributes = d.choice([attributes, attributes, {"kernel": sizes}])
    if d.between(0, 1):
        return d.builder.max_pool2d(x, nan_mode=d.nan_mode(), **attributes)
    return d.builder.avg_pool2d(x, d.zero_point(dtype), d.zero_point(dtype), **attributes)


def resize(d):
    typing, sizes, scale = d.typing("RESIZE"), d.between(3, 20, 2), d.between(1, 5, 4)
    offset = [d.between(-up, up - 1) for up in scale[::2]]
    border = [
        -(((size - 1) * up - start) % down)
        for size, up, down, start in zip(sizes, scale[::2], scale[1::2], offset, strict=True)
    ]
    return d.builder.resize(
        d.tensor((d.size(2), *sizes, d.size(40)), typing["T"]), scale, offset, border, mode=typing["mode"]
    )


def fft(d):
    shape = (d.size(3), 2 ** d.between(0, 4), 2 ** d.between(0, 5))
    if d.between(0, 1):
        return d.builder.rfft2d(d.tensor(shape, t.FP32))
    return d.builder.fft2d(d.tensor(shape, t.FP32), d.tensor(shape, t.FP32), inverse=bool(d.between(0, 1)))


FAMILIES = {
    f.__name__: f
    for f in (elementwise, quantized, layout, indexed, reduction, matmul, convolution, depthwise, pool, resize, fft)
}


def random_use(family, seed):
    """A graph and its inputs."""
    draw = Draw([seed, *family.encode()])
    results = FAMILIES[family](draw)
    return draw.builder.build(*([results] if isinstance(results, vkaccel.TensorSpec) else results)), draw.inputs


def random_network(seed):
    """Operators on each other's results: several outputs, an input among them, shared intermediates, mixed dtypes."""
    d = Draw(seed)
    b, shape = d.builder, (d.size(2), d.between(2, 9), d.between(2, 9), d.size(20))
    pools = {dtype: [d.input(random_values(d.random, shape, dtype))] for dtype in (t.FP32, t.INT8)}
    first = pools[t.FP32][0]

    def beside(x):
        """Something that broadcasts to x."""
        alike = [other for other in pools[x.dtype] if other.shape == x.shape]
        return d.choice(alike) if d.between(0, 1) else d.tensor(tuple(d.choice([1, size]) for size in x.shape), x.dtype)

    def convolved(x):
        depthwise, kernel, channels = d.between(0, 1), d.choice([1, 3]), x.shape[3]
        weights = random_values(
            d.random, (kernel, kernel, channels, 1) if depthwise else (channels, kernel, kernel, channels), x.dtype
        )
        zero = d.zero_point(x.dtype)
        framed = b.pad(x, [0, 0, *[kernel // 2] * 4, 0, 0], d.choice([zero, zero, 1]))
        if x.dtype == t.FP32:
            weights = b.cast(b.constant(weights / channels / kernel, t.FP16), dtype=t.FP32)
        return (b.depthwise_conv2d if depthwise else b.conv2d)(framed, weights, np.arange(channels) % 3, zero)

    def requantized(x):
        channels = x.shape[3]
        return b.rescale(
            x,
            d.between(2**29, 2**30, channels),
            [38] * channels,
            0,
            d.zero_point(t.INT8),
            per_channel=True,
            dtype=t.INT8,
        )

    def total(x):
        return b.operator(d.choice(["REDUCE_SUM", "REDUCE_MAX"]), x, axis=d.choice([3, 3, d.between(0, 2)]))

    def through_a_reshape(x):
        flat = b.reshape(x, d.choice([(x.size // x.shape[3], x.shape[3]), (x.size,), x.shape[::-1]]))
        return b.reshape(b.maximum(flat, d.tensor((*[1] * (len(flat.shape) - 1), flat.shape[-1]), x.dtype)), x.shape)

    def product(x):
        rows = b.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], x.shape[3]))
        return b.reshape(b.matmul(rows, random_values(d.random, (x.shape[0], *[x.shape[3]] * 2), x.dtype)), x.shape)

    either = [
        lambda x: b.clamp(x, min_val=-2, max_val=90),
        lambda x: b.transpose(x, perms=d.choice([(0, 2, 1, 3), (0, 3, 2, 1)])),
        lambda x: b.reverse(x, axis=d.between(0, 3)),
        lambda x: b.max_pool2d(x, kernel=(2, 2), pad=(1, 0, 1, 0)),
    ]
    moves = {
        t.FP32: [
            *either,
            lambda x: b.add(x, beside(x)),
            lambda x: b.mul(b.tanh(x), beside(x)),
            lambda x: b.mul(x, b.sigmoid(x)),
            lambda x: b.sub(x, b.tanh(b.mul(total(x), [[[[0.1]]]]))),
            lambda x: b.mul(e := b.exp(b.tanh(x)), b.reciprocal(total(e))),
            lambda x: b.add(x, b.tanh(b.cast(b.cast(d.tensor(x.shape, t.INT8), dtype=t.FP16), dtype=t.FP32))),
            lambda x: b.tanh(product(x)),
            convolved,
            through_a_reshape,
        ],
        t.INT8: [
            *either,
            lambda x: requantized(convolved(x)),
            lambda x: requantized(b.add(product(x), b.mul(x, beside(x)))),
            lambda x: b.table(x, random_values(d.random, 256, t.INT8)),
            lambda x: b.select(b.greater(b.cast(x, dtype=t.INT32), [[[[0]]]]), x, beside(x)),
            lambda x: b.bitwise_xor(x, b.reduce_max(x, axis=3)),
            lambda x: b.negate(b.avg_pool2d(x, 3, -2, kernel=(2, 2), pad=(1, 0, 0, 1)), 1, 2),
        ],
    }
    for _ in range(12):
        dtype = d.choice([t.FP32, t.FP32, t.INT8])
        pools[dtype].append(d.choice(moves[dtype])(d.choice(pools[dtype][-2:])))
    outputs = [
        first,
        b.cast(pools[t.FP32][-1], dtype=t.FP16),
        *(x for pool in pools.values() for x in (pool[-1], d.choice(pool))),
    ]
    return b.build(*outputs), d.inputs
