"""Draws a graph from the registered steps, then shapes and inputs for it."""

import numpy as np

from tests.onnx.random_graphs import arithmetic, data_dependent, layout, windows  # noqa: F401
from tests.onnx.random_graphs.draft import ONES, STEPS, SYMBOLS, Draft, compiled, evaluated

SIZES = [0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 20, 31, 32, 33, 63, 64, 65]
LARGE_SIZES = [100, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025]
USUAL_SIZES = dict.fromkeys([*SYMBOLS, ONES], 6)  # Every graph is valid at these.


def random_graph(seed, widened=False):
    """A third of the seeds give FP16. `widened` gives the same graph and values, with FP32 in place of FP16."""
    precision = np.float16 if seed % 3 == 2 else np.float32
    draft = Draft(seed, precision, np.float32 if widened else precision)
    wanted = draft.random.integers(2, 6)
    while len(draft.values) < wanted:
        step = STEPS[draft.random.integers(len(STEPS))]
        x = operand(draft, step)
        draft.choices = []
        results = attempt(draft, step, x)
        if results and draft.choices and draft.random.random() < 0.25:
            results += near_duplicate(draft, step, x)
        draft.values += results
    used = set().union(*(draft.ancestors[y.name] for y in draft.values))
    draft.outputs += [y for y in draft.values if y.name not in used or draft.random.random() < 0.15]
    draft.outputs = list(dict.fromkeys(draft.outputs))
    return draft


def operand(draft, step):
    """The latest value that suits a step, as a rule, so that steps form chains which can fuse."""

    def suits(x):
        if x.kind not in step.kinds or x.rank not in step.ranks or (step.exact and not x.exact):
            return False
        return not step.image or x.shape[1] in range(1, 33)

    if suitable := list(filter(suits, draft.values)):
        return suitable[-1] if draft.random.random() < 0.75 else draft.choice(*suitable)
    shape = [draft.size() for _ in range(draft.choice(*step.ranks))]
    if step.image:
        shape[:2] = draft.choice(1, 2, "a"), draft.choice(1, 3, 4, 8)
    dtypes = {"f": [draft.float] * 6, "i": [np.int64, np.int32], "b": [np.bool_]}
    return draft.input(shape, draft.choice(*(dtype for kind in step.kinds for dtype in dtypes[kind])))


def attempt(draft, step, x):
    """Takes a step and gives its results, or gives none if that would make the graph invalid at the usual sizes."""
    guards = list(draft.guards)
    results = step(draft, x)
    for y in results:
        draft.limit(y.shape)
    if draft.accepts(USUAL_SIZES):
        return results
    draft.guards = guards
    return []


def near_duplicate(draft, step, x):
    """Takes the last step again, with one choice changed."""
    draft.replay = list(draft.choices)
    draft.replay[draft.random.integers(len(draft.replay))] += 1
    results = attempt(draft, step, x)
    draft.replay = []
    return results


def random_sizes(draft, random, count):
    """Sizes for `count` runs, in random order. Some differ from others in one symbol, and one shape comes twice."""
    shapes = [x.shape for x in used_inputs(draft)]
    symbols = [name for name in SYMBOLS if any(name in compiled(size).co_names for shape in shapes for size in shape)]

    def redrawn(sizes, names):
        for _ in range(100):
            new = sizes | {name: int(random.choice(SIZES if random.random() < 0.9 else LARGE_SIZES)) for name in names}
            if new != sizes and draft.accepts(new):
                return new
        return sizes

    runs = [redrawn(USUAL_SIZES, [*symbols, ONES])]
    while len(runs) < count - 1:
        names = [*symbols, ONES] if len(runs) % 2 else random.permutation(symbols)[:1].tolist()
        runs.append(redrawn(runs[-1], names))
    runs.append(redrawn(runs[0], [ONES]))
    return [runs[index] for index in random.permutation(count)]


def used_inputs(draft):
    needed = draft.lineage([y.name for y in draft.outputs])
    return [x for x in draft.inputs.values() if x.name in needed]


def shape_at(x, sizes):
    return tuple(evaluated(size, sizes) for size in x.shape)


def random_inputs(draft, random, sizes):
    return {
        x.name: np.asarray(draft.fillers[x.name](random, shape_at(x, sizes), sizes), x.dtype)
        for x in used_inputs(draft)
    }
