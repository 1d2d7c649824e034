"""What each operator accepts and gives. The reader, the writer, the builder and the docs use this table."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from vkaccel.errors import InvalidGraphError
from vkaccel.graph import attention_shapes
from vkaccel.graph import inference as infer
from vkaccel.graph.dtypes import ALL, BF16, BOOL, FP8E4M3, FP8E5M2, FP16, FP32, INT4, INT8, INT16, INT32, INT48, REALS
from vkaccel.graph.ir import Operator
from vkaccel.graph.signatures import REQUIRED, Call, Rule, Typing, dtype_of, matching_typings
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec


def _typings(keys: str, *rows: tuple[Any, ...]) -> list[Typing]:
    return [dict(zip(keys.split(), row, strict=True)) for row in rows]


def _each(*dtypes: DType) -> list[Typing]:
    return [{"T": dtype} for dtype in dtypes]


_INTS, _FP8 = (INT8, INT16, INT32), (FP8E4M3, FP8E5M2)
_NUMBERS, _STORED = (INT32, *REALS), (*_INTS, *_FP8, *REALS)
_MOVED, _POOLED = _each(BOOL, *_STORED), _each(INT8, INT16, *_FP8, *REALS)
_CONVOLVED = _typings(
    "T W R acc_type",
    (INT8, INT8, INT32, INT32),
    (INT8, INT4, INT32, INT32),
    (INT16, INT8, INT48, INT48),
    *((fp8, fp8, FP16, FP16) for fp8 in _FP8),
    *((real, real, real, FP32) for real in REALS),
    (FP16, FP16, FP16, FP16),
)
_AVERAGED = _typings(
    "T acc_type", *product((INT8, INT16), [INT32]), *product(REALS, [FP32]), *product((*_FP8, FP16), [FP16])
)
_MULTIPLIED = _typings("T R", (INT8, INT32), (INT16, INT48), *product((*_FP8, FP16), [FP16]), *product(REALS, [FP32]))
_RESIZED = _typings(
    "T R mode",
    (INT8, INT32, "BILINEAR"),
    (INT16, INT48, "BILINEAR"),
    *((real, real, "BILINEAR") for real in REALS),
    *((dtype, dtype, "NEAREST") for dtype in (INT8, INT16, *REALS)),
)
_CAST = _typings(
    "T R",
    *(
        pair
        for one, others in [
            (BOOL, _INTS),
            (INT8, (INT16, INT32, *REALS)),
            (INT16, (INT32, *REALS)),
            (INT32, REALS),
            *((fp8, REALS) for fp8 in _FP8),
            (FP32, (FP16, BF16)),
        ]
        for other in others
        for pair in ((one, other), (other, one))
    ),
)
_RESCALED = _typings(
    "T R M scale32",
    *((x, result, *scale) for scale in ((INT32, True), (INT16, False)) for x in (*_INTS, INT48) for result in _INTS),
)

_NAN_MODE, _AXIS = {"nan_mode": "PROPAGATE"}, {"axis": REQUIRED}
_POOLING = {"kernel": REQUIRED, "stride": (1, 1), "pad": (0,) * 4}
_ACCURACY = {"local_bound": False, "acc_type": None}
_MASKS, _ATTENDING = "bias:real=0 mask:bool=1", dict.fromkeys(("causal", "scale"))
_CONVOLUTION = "input:T weight:W bias:R input_zp:T!=0 weight_zp:W!=0 -> R"


def _convolution(axes: int) -> Rule:
    geometry = {"pad": (0, 0) * axes, "stride": (1,) * axes, "dilation": (1,) * axes}
    return Rule(_CONVOLUTION, _CONVOLVED, infer.convolution, geometry | _ACCURACY)


def _unary(*dtypes: DType) -> Rule:
    return Rule("input1:T -> T", _each(*dtypes), infer.same)


def _binary(*dtypes: DType, result: str = "T", **attributes: Any) -> Rule:
    return Rule(f"input1:T input2:T -> {result}", _each(*dtypes), infer.broadcast, attributes)


def _reduction(*dtypes: DType, **attributes: Any) -> Rule:
    return Rule("input:T -> T", _each(*dtypes), infer.reduction, _AXIS | attributes)


def _all(kinds: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(kinds.split(), rule)


PUBLIC_RULES: dict[str, Rule] = {
    "ARGMAX": Rule("input:T -> int32", _POOLED, infer.argmax, _AXIS | _NAN_MODE),
    "AVG_POOL2D": Rule(
        "input:T input_zp:T!=0 output_zp:T!=0 -> T", _AVERAGED, infer.pool, _POOLING | {"acc_type": None}
    ),
    "MAX_POOL2D": Rule("input:T -> T", _POOLED, infer.pool, _POOLING | _NAN_MODE),
    **_all("CONV2D DEPTHWISE_CONV2D", _convolution(2)),
    "CONV3D": _convolution(3),
    "TRANSPOSE_CONV2D": Rule(
        _CONVOLUTION, _CONVOLVED, infer.convolution, {"out_pad": (0,) * 4, "stride": (1, 1), **_ACCURACY}
    ),
    "MATMUL": Rule("a:T b:T a_zp:T!=0 b_zp:T!=0 -> R", _MULTIPLIED, infer.matmul),
    "FFT2D": Rule("input_real:T input_imag:T -> T T", _each(FP32), infer.fft, {"inverse": False, "local_bound": False}),
    "RFFT2D": Rule("input_real:T -> T T", _each(FP32), infer.fft, {"local_bound": False}),
    "CLAMP": Rule(
        "input:T -> T",
        _each(INT8, INT16, *REALS),
        infer.clamp,
        {"min_val": REQUIRED, "max_val": REQUIRED, **_NAN_MODE},
    ),
    **_all("CEIL COS ERF EXP FLOOR LOG RECIPROCAL RSQRT SIGMOID SIN TANH", _unary(*REALS)),
    "ABS": _unary(*_NUMBERS),
    "BITWISE_NOT": _unary(*_INTS),
    "CLZ": _unary(INT32),
    "LOGICAL_NOT": _unary(BOOL),
    "NEGATE": Rule("input1:T input1_zp:T!=0 output_zp:T!=0 -> T", _each(*_INTS, *REALS), infer.negate),
    **_all("ADD SUB", _binary(*_NUMBERS)),
    **_all("BITWISE_AND BITWISE_OR BITWISE_XOR LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", _binary(*_INTS)),
    **_all("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", _binary(BOOL)),
    **_all("MAXIMUM MINIMUM", _binary(*_NUMBERS, **_NAN_MODE)),
    **_all("EQUAL GREATER GREATER_EQUAL", _binary(*_NUMBERS, result="bool")),
    "ARITHMETIC_RIGHT_SHIFT": _binary(*_INTS, round=False),
    "INTDIV": Rule("input1:T input2:T -> T", _each(INT32), infer.broadcast, faults=1),
    "POW": _binary(*REALS),
    "MUL": Rule(
        "input1:T input2:T shift:int8!=0 -> R",
        _typings("T R", *product(_INTS, [INT32]), *zip(REALS, REALS, strict=True)),
        infer.mul,
    ),
    "TABLE": Rule("input1:T table:T! -> R", _typings("T R", (INT8, INT8), (INT16, INT32)), infer.table),
    "SELECT": Rule("input1:bool input2:T input3:T -> T", _each(BOOL, *_INTS, *REALS), infer.broadcast),
    "CAST": Rule("input:T -> R", _CAST, infer.same),
    "RESCALE": Rule(
        "input:T multiplier:M! shift:int8! input_zp:T!=0 output_zp:R!=0 -> R",
        _RESCALED,
        infer.rescale,
        {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
        | dict.fromkeys(("per_channel", "input_unsigned", "output_unsigned"), False),
    ),
    **_all("REDUCE_ALL REDUCE_ANY", _reduction(BOOL)),
    **_all("REDUCE_MAX REDUCE_MIN", _reduction(*_INTS, *REALS, **_NAN_MODE)),
    "REDUCE_PRODUCT": _reduction(*REALS),
    "REDUCE_SUM": _reduction(*_NUMBERS),
    "CONCAT": Rule("*input1:T -> T", _MOVED, infer.concat, _AXIS),
    "IDENTITY": _unary(*ALL),
    "PAD": Rule("input1:T padding:shape! pad_const:T!=0 -> T", _MOVED, infer.pad),
    "RESHAPE": Rule("input1:T shape:shape! -> T", _MOVED, infer.reshape),
    "REVERSE": Rule("input1:T -> T", _MOVED, infer.reverse, _AXIS),
    "SLICE": Rule("input1:T start:shape! size:shape! -> T", _MOVED, infer.slice_),
    "TILE": Rule("input1:T multiples:shape! -> T", _MOVED, infer.tile),
    "TRANSPOSE": Rule("input1:T -> T", _MOVED, infer.transpose, {"perms": REQUIRED}),
    "GATHER": Rule("values:T indices:int32 -> T", _each(*_STORED), infer.gather, faults=1),
    "SCATTER": Rule("values:T indices:int32 input:T -> T", _each(*_STORED), infer.scatter, faults=1),
    "RESIZE": Rule("input:T scale:shape! offset:shape! border:shape! -> R", _RESIZED, infer.resize, {"mode": REQUIRED}),
    "COND_IF": Rule(
        "condition:bool *input_list:any", [{}], infer.cond_if, dict.fromkeys(("then_graph", "else_graph"), REQUIRED)
    ),
    "WHILE_LOOP": Rule(
        "*input_list:any", [{}], infer.while_loop, dict.fromkeys(("cond_graph", "body_graph"), REQUIRED)
    ),
    "VARIABLE_READ": Rule("", [{}], infer.variable_read, {"name": REQUIRED}),
    "VARIABLE_WRITE": Rule("input1:any", [{}], infer.variable_write, {"name": REQUIRED}),
    "ATTENTION": Rule(
        f"q:T k:real v:real {_MASKS}",
        _each(*REALS),
        attention_shapes.forward,
        _ATTENDING | {"spelled_out": False},
        custom=True,
    ),
    "ATTENTION_BACKWARD": Rule(
        f"grad_out:real q:T k:real v:real out:real lse:real {_MASKS}",
        _each(*REALS),
        attention_shapes.backward,
        _ATTENDING,
        faults=1,
        custom=True,
    ),
    "MERGE_ATTENTION": Rule("outs:T lses:real", _each(*REALS), attention_shapes.merge, faults=1, custom=True),
    "PAGED_ATTENTION": Rule(
        "q:T k_cache:real v_cache:real block_table:int32 context_lens:int32 -> R",
        _typings("T R", *product(REALS, REALS)),
        attention_shapes.paged,
        {"scale": None},
        faults=2,
        custom=True,
    ),
}
# What ONNX needs besides. Only its importer writes these, and it gives any operator any type that makes sense.
RULES = PUBLIC_RULES | {
    **_all("ATAN LOG1P ROUND SQRT", _unary()),
    **_all("DIV REMAINDER", _binary()),  # integers divide toward zero; unlike INTDIV, DIV checks nothing
    "CONVERT": _unary(),  # a cast as in C
    "BITCAST": Rule("input1:T -> R", [], infer.bitcast),
    "STRIDED_SLICE": Rule("input1:T -> T", [], infer.strided_slice, {"box": REQUIRED}),
    # As GATHER and SCATTER, with int64 indices too, and negative ones counting from the end.
    "TAKE": Rule("values:T indices:any -> T", [], infer.gather, faults=1),
    "PUT": Rule("values:T indices:any input:T -> T", [], infer.scatter, faults=1),
    "SUM_POOL2D": Rule("input:T -> T", [], infer.pool, _POOLING),
    # 0, 1, 2 and so on; a small tensor whose elements are sizes; and the host's read of one that sizes depend on.
    "RANGE": Rule("-> int32", [], infer.declared, {"result_shape": REQUIRED}),
    "SIZES": Rule("-> T", [], infer.declared, {"result_shape": REQUIRED, "elements": REQUIRED}),
    "READ": Rule("input1:any", [], infer.nothing, {"key": REQUIRED}),
    "TOPK": Rule("input:T -> int32", [], infer.top_k, {"k": REQUIRED, "largest": True}),  # the positions, by row
}


def possible_results(
    operator: Operator, operands: list[TensorSpec], constants: Mapping[str, Array], variables: Mapping[str, Array]
) -> list[list[tuple[Shape, DType]]]:
    """Each list of results that the operator may give.

    Raises InvalidGraphError, or UnsupportedError if the answer depends on an operand that is not constant.
    """
    rule = RULES[operator.kind]
    roles = rule.roles_for(len(operands))
    if roles is None:
        names = ", ".join(role.name for role in rule.roles)
        raise InvalidGraphError(f"{operator}: takes {len(rule.roles)} operands ({names}), but has {len(operands)}")
    typings = matching_typings(rule, operator, list(zip(roles, operands, strict=True)))
    inferred = rule.infer(Call(operator, roles, operands, constants, variables))
    if isinstance(inferred, list):
        return [[(spec.shape, spec.dtype) for spec in inferred]]
    return [[(inferred, dtype_of(name, typing)) for name in rule.results] for typing in typings]
