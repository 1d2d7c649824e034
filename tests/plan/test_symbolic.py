"""Whatever is computed from Symbolic sizes, an Evaluator gives what plain ints would, or refuses the run."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from vkaccel.plan import sizes
from vkaccel.plan.evaluation import Evaluator
from vkaccel.plan.symbolic import Dimension, Trace

STEPS = [
    operator.add,
    operator.sub,
    operator.mul,
    sizes.minimum,
    sizes.maximum,
    lambda a, b: a // b if b else a,
    lambda a, b: a % b if b else a,
    lambda a, b: sizes.ceil_div(a, b) if b > 0 else a,
    lambda a, b: a + 1 if a < b else b,
    lambda a, b: a * 2 if a == b else b,
    lambda a, b: abs(a) + int(b),
    lambda a, b: sizes.clipped(a, 0, abs(b)),
]
programs = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=7)
shapes = st.tuples(*[st.integers(1, 9)] * 3)


def computed(program, shape):
    values = [*shape, 1, 2, 8, -3]
    for step, a, b in program:
        values.append(step(values[a % len(values)], values[b % len(values)]))
    return values


def evaluator_of(program, shape):
    trace = Trace()
    symbols = tuple(trace.given(Dimension(0, axis), size, (1, 99)) for axis, size in enumerate(shape))
    values = computed(program, symbols)
    evaluator = Evaluator(trace, [symbols], values, [])

    def evaluate(other):
        found = evaluator((other,), {})
        return found and [evaluator.value(value, found) for value in values]

    return evaluate


@settings(max_examples=400)
@given(programs, shapes, st.lists(shapes, min_size=10, max_size=10))
def test_any_run_that_the_guards_admit_gets_the_right_sizes(program, first, others):
    evaluate = evaluator_of(program, first)
    assert evaluate(first) == computed(program, first)
    for shape in others:
        assert evaluate(shape) in (None, computed(program, shape))


def test_arithmetic_guards_nothing_and_a_comparison_guards_its_answer():
    arithmetic = [(operator.mul, 0, 1), (sizes.minimum, 7, 2), (operator.floordiv, 8, 4)]
    assert evaluator_of(arithmetic, (5, 6, 7))((1, 9, 99))[-3:] == [9, 9, 4]
    evaluate = evaluator_of([(lambda a, b: int(a < b), 0, 1)], (5, 6, 7))
    assert [evaluate(shape) is not None for shape in [(1, 2, 3), (2, 2, 3), (8, 9, 1), (8, 9)]] == [
        True,
        False,
        True,
        False,
    ]
