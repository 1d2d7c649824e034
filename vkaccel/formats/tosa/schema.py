"""The numbers and field slots of TOSA's flatbuffer schema."""

from enum import IntEnum

from vkaccel.graph import dtypes as t
from vkaccel.graph.rules import RULES

IDENTIFIER = b"TOSA"

GraphField = IntEnum("GraphField", "version regions", start=0)
VersionField = IntEnum("VersionField", "major minor patch draft", start=0)
RegionField = IntEnum("RegionField", "name blocks", start=0)
BlockField = IntEnum("BlockField", "name operators tensors inputs outputs shapes", start=0)
TensorField = IntEnum("TensorField", "name shape type data variable is_unranked variable_name offset size", start=0)
ShapeField = IntEnum("ShapeField", "name rank data", start=0)
OperatorField = IntEnum("OperatorField", "op attribute_type attribute inputs outputs", start=0)

DTYPES = {
    1: t.BOOL,
    2: t.INT4,
    3: t.INT8,
    4: t.INT16,
    5: t.INT32,
    6: t.INT48,
    7: t.FP32,
    8: t.FP16,
    9: t.BF16,
    11: t.FP8E4M3,
    12: t.FP8E5M2,
}
SHAPE_DTYPE = 10
LATER_DTYPES = dict(enumerate(["FP6E2M3", "FP6E3M2", "FP4E2M1", "FP8UE8M0", "INT64", "MXINT8"], start=13))

_TOSA_1_0 = """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D CLAMP ERF
    SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT
    LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP
    FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY
    REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER
    RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
"""
_TOSA_1_1_DRAFT = """
    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE SUB_SHAPE MUL_SHAPE
    SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE
    DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE
    RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
"""
# An operator's attribute table has the same number in its union.
OPERATORS = dict(enumerate((_TOSA_1_0 + _TOSA_1_1_DRAFT).split(), start=1))


def attribute_fields(kind: str) -> list[str]:
    """The fields of an operator's attribute table, by slot."""
    if kind == "CUSTOM":
        return ["operator_name", "domain_name", "implementation_attrs"]
    # A variable is named by its tensor.
    return list(RULES[kind].attributes) if kind in RULES and not kind.startswith("VARIABLE") else []
