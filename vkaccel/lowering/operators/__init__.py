"""The lowering of each operator, in a file for each family."""

from collections.abc import Callable

from vkaccel.graph.rules import RULES
from vkaccel.lowering.operators import control, layout, sizes
from vkaccel.lowering.operators.attention.backward import lower_attention_backward
from vkaccel.lowering.operators.attention.forward import lower_attention
from vkaccel.lowering.operators.attention.merge import lower_merge
from vkaccel.lowering.operators.attention.paged import lower_paged_attention
from vkaccel.lowering.operators.convolution import lower_convolution, lower_transpose_convolution
from vkaccel.lowering.operators.elementwise import FORMULAS, lower_elementwise
from vkaccel.lowering.operators.faults import lower_integer_division
from vkaccel.lowering.operators.fft import lower_fft
from vkaccel.lowering.operators.matmul import lower_matmul
from vkaccel.lowering.operators.reduction import lower_argmax, lower_reduction
from vkaccel.lowering.operators.resize import lower_resize
from vkaccel.lowering.operators.sort import lower_top_k
from vkaccel.lowering.operators.window import lower_avg_pool, lower_depthwise, lower_max_pool, lower_sum_pool
from vkaccel.lowering.planner import Node
from vkaccel.lowering.views import View

LOWERINGS: dict[str, Callable[[Node], View | list[View]]] = {
    **dict.fromkeys(FORMULAS, lower_elementwise),
    **dict.fromkeys((kind for kind in RULES if kind.startswith("REDUCE_")), lower_reduction),
    "ARGMAX": lower_argmax,
    "ATTENTION": lower_attention,
    "ATTENTION_BACKWARD": lower_attention_backward,
    "AVG_POOL2D": lower_avg_pool,
    "BITCAST": layout.bitcast,
    "CONCAT": layout.concat,
    "CONV2D": lower_convolution,
    "CONV3D": lower_convolution,
    "DEPTHWISE_CONV2D": lower_depthwise,
    "FFT2D": lower_fft,
    "GATHER": layout.gather,
    "IDENTITY": layout.identity,
    "INTDIV": lower_integer_division,
    "MATMUL": lower_matmul,
    "MAX_POOL2D": lower_max_pool,
    "MERGE_ATTENTION": lower_merge,
    "PAD": layout.pad,
    "PAGED_ATTENTION": lower_paged_attention,
    "PUT": layout.scatter,
    "RANGE": sizes.lower_range,
    "READ": sizes.lower_read,
    "RESHAPE": layout.reshape,
    "RESIZE": lower_resize,
    "REVERSE": layout.reverse,
    "RFFT2D": lower_fft,
    "SCATTER": layout.scatter,
    "SIZES": sizes.lower_sizes,
    "SLICE": layout.slice_,
    "STRIDED_SLICE": layout.strided_slice,
    "SUM_POOL2D": lower_sum_pool,
    "TAKE": layout.gather,
    "TILE": layout.tile,
    "TOPK": lower_top_k,
    "TRANSPOSE": layout.transpose,
    "TRANSPOSE_CONV2D": lower_transpose_convolution,
    "VARIABLE_READ": control.variable_read,
    "VARIABLE_WRITE": control.variable_write,
}
CONTROL_FLOW = {"COND_IF": control.cond_if, "WHILE_LOOP": control.while_loop}
