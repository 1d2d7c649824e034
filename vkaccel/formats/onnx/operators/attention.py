"""Attention. What the fused kernel does not cover is left to the operator's function."""

import math

from vkaccel.formats.onnx.arrays import concat
from vkaccel.formats.onnx.context import current_import
from vkaccel.formats.onnx.operators.registry import Call, translates
from vkaccel.formats.onnx.values import Value
from vkaccel.graph.attention_shapes import MAX_HEAD_SIZE
from vkaccel.graph.dtypes import BOOL, REALS
from vkaccel.plan.sizes import clipped


@translates("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
    call: Call,
) -> list[Value] | None:
    if softcap or lengths or call.wants(3) or not all(x.size and x.dtype in REALS for x in (q, k, v)):
        return None
    packed = q.rank == 3
    if packed:
        pairs = ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        q, k, v = (x.reshape(*x.shape[:2], heads, -1).moveaxis(2, 1) for x, heads in pairs)
    causal = "top_left" if is_causal else None
    if past_key is not None and past_value is not None:
        if is_causal and k.shape[2] != q.shape[2]:
            return None
        k, v, causal = concat([past_key, k], 2), concat([past_value, v], 2), causal and "bottom_right"
    if any(x.shape[3] > MAX_HEAD_SIZE for x in (q, v)) or (mask and mask.dtype not in (BOOL, *REALS)):
        return None
    if mask is not None and call.node.version >= 24:
        missing = [(0, 0)] * (mask.rank - 1) + [(0, clipped(k.shape[2] - mask.shape[-1], 0))]
        mask = mask.pad(missing, 0 if mask.dtype == BOOL else -math.inf)
    given = mask and mask.spec()
    masks = (None, given) if mask and mask.dtype == BOOL else (given, None)
    operands = (*(x.spec() for x in (q, k, v)), *masks)
    out = Value.held_in(current_import.get().apply("ATTENTION", *operands, causal=causal, scale=scale))
    return [out.moveaxis(1, 2).reshape(q.shape[0], q.shape[2], -1) if packed else out, k, v]
