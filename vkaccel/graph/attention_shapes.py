"""What the attention operators require of their operands, and the results that they give."""

from vkaccel.errors import UnsupportedError
from vkaccel.graph.dtypes import FP32
from vkaccel.graph.signatures import Call
from vkaccel.plan.sizes import same
from vkaccel.plan.specs import Shape, TensorSpec

MAX_HEAD_SIZE = 512


def forward(call: Call) -> list[TensorSpec]:
    q, k, v = (call.shape(role, 4) for role in "qkv")
    call.require(
        q[0] == k[0] and k[:3] == v[:3] and q[3] == k[3],
        "the layout is [batch, heads, tokens, dim], with one batch, one dim for q and k, and the same heads and tokens "
        f"for k and v, but q is {list(q)}, k is {list(k)} and v is {list(v)}",
    )
    _check_heads(call, q[1], k[1], q[3], v[3])
    scores = (*q[:3], k[2])
    for role in ("bias", "mask"):
        shape = call.operand(role).shape
        call.require(
            len(shape) <= 4 and all(_broadcasts(*pair) for pair in zip(shape[::-1], scores[::-1], strict=False)),
            f"{role} is {list(shape)}, but must broadcast to [batch, heads, q tokens, k tokens], {list(scores)}",
        )
    return [TensorSpec("out", (*q[:3], v[3]), call.operand("q").dtype), TensorSpec("lse", q[:3], FP32)]


def _broadcasts(size: int, full: int) -> bool:
    return same(size, 1) or size in (full, 1)


def backward(call: Call) -> list[TensorSpec]:
    out, lse = forward(call)
    for role, wanted in (("grad_out", out.shape), ("out", out.shape), ("lse", lse.shape)):
        found = call.operand(role).shape
        call.require(found == wanted, f"{role} is {list(found)}, but must be {list(wanted)} for this q and v")
    return [call.operand(role) for role in ("q", "k", "v", "bias")]


def merge(call: Call) -> list[TensorSpec]:
    outs, lses = call.shape("outs", 5), call.shape("lses", 4)
    call.require(
        lses == outs[:4],
        f"outs is {list(outs)}, as [shards, batch, heads, tokens, dim], so lses must be {list(outs[:4])}, "
        f"but is {list(lses)}",
    )
    return [TensorSpec("out", outs[1:], call.operand("outs").dtype), TensorSpec("lse", lses[1:], FP32)]


def paged(call: Call) -> Shape:
    q, k, v = call.shape("q", 3), call.shape("k_cache", 4), call.shape("v_cache", 4)
    call.require(
        k[:3] == v[:3] and q[2] == k[3],
        "q is [batch, heads, dim] and each cache [blocks, block_size, kv_heads, dim], with one dim for q and k_cache, "
        f"but q is {list(q)}, k_cache is {list(k)} and v_cache is {list(v)}",
    )
    _check_heads(call, q[1], k[2], q[2], v[3])
    table, lengths = call.shape("block_table", 2), call.shape("context_lens", 1)
    call.require(
        q[0] == table[0] == lengths[0],
        f"q has a batch of {q[0]}, but block_table is {list(table)} and context_lens is {list(lengths)}",
    )
    if max(k[0], table[1]) * k[1] >= 2**30:
        raise UnsupportedError(f"{call.operator}: a cache and a table row must each cover fewer than 2**30 tokens")
    return (*q[:2], v[3])


def _check_heads(call: Call, heads: int, key_heads: int, *sizes: int) -> None:
    call.require(
        key_heads and heads % key_heads == 0, f"q has {heads} heads, which is not a multiple of k's {key_heads}"
    )
    call.require(all(sizes), "a head size is 0")
    if any(size > MAX_HEAD_SIZE for size in sizes):
        raise UnsupportedError(f"{call.operator}: the head size is {max(sizes)}, but can be {MAX_HEAD_SIZE} at most")
