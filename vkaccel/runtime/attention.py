"""The attention functions. Each checks its arguments, and runs a graph that its device keeps for their shapes."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from vkaccel.errors import InputError, InvalidGraphError
from vkaccel.graph import dtypes
from vkaccel.graph.arrays import as_array, as_reals, converted
from vkaccel.graph.draft import Draft
from vkaccel.graph.dtypes import BOOL, FP32, INT32, REALS
from vkaccel.graph.ir import Graph
from vkaccel.graph.signatures import as_attribute
from vkaccel.native.adapters import Selector
from vkaccel.plan.specs import Array, DType, TensorSpec
from vkaccel.runtime.device import Device, shared_device
from vkaccel.runtime.load import program_of
from vkaccel.runtime.tensor import Tensor

Operand: TypeAlias = Array | Tensor
Where: TypeAlias = Device | Selector | None


class Gradients(NamedTuple):
    dq: Any
    dk: Any
    dv: Any
    dbias: Any  # None without a bias


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    bias: Any = None,
    mask: Any = None,
    causal: bool | str | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    device: Where = None,
) -> Any:
    """softmax(q @ k' * scale + bias) @ v, over [batch, heads, tokens, dim]. k and v may have fewer heads.

    bias:        broadcasts to [batch, heads, q tokens, k tokens]
    mask:        booleans that broadcast likewise; True keeps. A row with no key left gives zeros.
    causal:      "top_left" or "bottom_right"; or True, if there are as many queries as keys
    scale:       1 / sqrt(dim) unless given
    return_lse:  also return each row's natural log-sum-exp, in FP32
    """
    operands = _reals(q=q, k=k, v=v) | _masks(bias, mask)
    names, attributes = ("out", "lse")[: 1 + bool(return_lse)], _attributes(operands, causal, scale)
    results = _operate("ATTENTION", operands, names, attributes, device)
    return tuple(results) if return_lse else results[0]


def attention_backward(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    bias: Any = None,
    mask: Any = None,
    causal: bool | str | None = None,
    scale: float | None = None,
    device: Where = None,
) -> Gradients:
    """The gradients of `attention`, each in its operand's shape and dtype, given that call's `out` and `lse`."""
    operands = _reals(grad_out=grad_out, q=q, k=k, v=v, out=out, lse=lse) | _masks(bias, mask)
    names, attributes = Gradients._fields[: 3 + (bias is not None)], _attributes(operands, causal, scale)
    return Gradients(*[*_operate("ATTENTION_BACKWARD", operands, names, attributes, device), None][:4])


def merge_attention(outs: Sequence[Any], lses: Sequence[Any], *, device: Where = None) -> tuple[Any, Any]:
    """The output and log-sum-exp of attention over all keys, from those over each shard of them."""
    groups = {"outs": _listed(outs, "outs"), "lses": _listed(lses, "lses")}
    if not 0 < len(groups["outs"]) == len(groups["lses"]):
        raise InputError(
            f"there are {len(groups['outs'])} outs and {len(groups['lses'])} lses; pass one of each a shard"
        )
    operands = _reals(**{f"{role}[{i}]": x for role, group in groups.items() for i, x in enumerate(group)})

    def stacked(draft: Draft, role: str) -> TensorSpec:
        first, *_ = specs = [spec for name, spec in draft.tensors.items() if name.startswith(f"{role}[")]
        if len(first.shape) != {"outs": 4, "lses": 3}[role]:
            layout = "[batch, heads, tokens" + ", dim" * (role == "outs")
            raise InputError(f"{role} is a list of {layout}] tensors, one a shard, but it holds {first}")
        if other := next((spec for spec in specs if spec[1:] != first[1:]), None):
            raise InputError(f"shards must be alike, but there are {first} and {other}")
        return draft.joined([draft.reshaped(spec, (1, *spec.shape)) for spec in specs], 0)

    def build(draft: Draft) -> list[TensorSpec]:
        return draft.apply_all("MERGE_ATTENTION", *(stacked(draft, role) for role in groups), names=("out", "lse"))

    out, lse = _run("MERGE_ATTENTION", operands, build, operands["outs[0]"], device)
    return out, lse


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    context_lens: Any,
    *,
    scale: float | None = None,
    out_dtype: DTypeLike | None = None,
    device: Where = None,
) -> Any:
    """One step of decoding: q is [batch, heads, dim], and each cache [blocks, block_size, kv_heads, dim].

    Token t of sequence b lies in block `block_table[b, t // block_size]`, for t below `context_lens[b]`.
    Keep the caches in Tensors, and add tokens with `Tensor.write(..., at=(blocks, offsets))`.
    """
    operands: dict[str, Operand | None] = {**_reals(q=q, k_cache=k_cache, v_cache=v_cache)}
    for role, value in (("block_table", block_table), ("context_lens", context_lens)):
        operands[role] = _bound(value, role, INT32) if isinstance(value, Tensor) else converted(value, INT32, role)
    dtype = None if out_dtype is None else dtypes.as_dtype(out_dtype)
    if dtype is not None and dtype not in REALS:
        raise InputError(f"out_dtype is {dtype}, but must be {dtypes.names(REALS)}")
    attributes = {"scale": as_attribute("paged_attention", "scale", scale, FP32), "dtype": dtype}
    (out,) = _operate("PAGED_ATTENTION", operands, ("out",), attributes, device)
    if any(x is not None and 0 in x.shape for x in operands.values()) and np.asarray(context_lens).any():
        raise InputError("the cache or the block table is empty, so every one of context_lens must be 0")
    return out


def _bound(tensor: Tensor, role: str, *allowed: DType) -> Tensor:
    if tensor.dtype not in allowed:
        raise InputError(f"{role} is {tensor}, but a Tensor is bound as it is, so it must be {dtypes.names(allowed)}")
    return tensor


def _reals(**values: Any) -> dict[str, Operand]:
    if absent := [role for role, value in values.items() if value is None]:
        raise InputError(f"{absent[0]} is None; pass an array or a Tensor")
    return {
        role: _bound(value, role, *REALS) if isinstance(value, Tensor) else as_reals(value, role)
        for role, value in values.items()
    }


def _listed(shards: Any, role: str) -> list[Any]:
    try:
        return list(shards)
    except TypeError as error:
        raise InputError(f"{role} is a list with one array or Tensor a shard, not {type(shards).__name__}") from error


def _masks(bias: Any, mask: Any) -> dict[str, Operand | None]:
    """Either would convert to the other's dtype, and then mean something else."""
    bias, mask = (
        value if value is None or isinstance(value, Tensor) else as_array(value, role)
        for role, value in (("bias", bias), ("mask", mask))
    )
    if bias is not None and bias.dtype == BOOL:
        raise InputError("bias is added to the scores, so it cannot be bool; pass booleans as mask=")
    if mask is not None and mask.dtype.kind not in "biu":
        raise InputError(f"mask is {mask.dtype}, but must be bool, where True keeps; pass an additive mask as bias=")
    if mask is not None:
        mask = _bound(mask, "mask", BOOL) if isinstance(mask, Tensor) else converted(mask, BOOL, "mask")
    return {"bias": None if bias is None else _reals(bias=bias)["bias"], "mask": mask}


def _attributes(operands: Mapping[str, Any], causal: bool | str | None, scale: float | None) -> dict[str, Any]:
    if isinstance(causal, bool | np.bool_):
        tokens, keys = (operands[role].shape[2:3] for role in "qk")
        if causal and tokens and keys and tokens != keys:
            raise InputError(
                f"causal=True is ambiguous with {tokens[0]} queries and {keys[0]} keys; "
                'pass "top_left", or "bottom_right" if the queries are the last tokens'
            )
        causal = "top_left" if causal else None
    return {name: as_attribute("attention", name, x, FP32) for name, x in (("causal", causal), ("scale", scale))}


def _operate(
    kind: str, operands: Mapping[str, Operand | None], names: Sequence[str], attributes: dict[str, Any], device: Where
) -> list[Any]:
    def build(draft: Draft) -> list[TensorSpec]:
        return draft.apply_all(kind, *map(draft.tensors.get, operands), names=names, **attributes)[: len(names)]

    given = {role: value for role, value in operands.items() if value is not None}
    return _run((kind, names, *attributes.values()), given, build, given["q"], device)


def _run(
    key: Hashable,
    operands: Mapping[str, Operand],
    build: Callable[[Draft], list[TensorSpec]],
    lead: Operand,
    device: Where,
) -> list[Any]:
    """The results are Tensors if `lead` is one."""
    if device is None:
        device = next((value.device for value in operands.values() if isinstance(value, Tensor)), None)
    specs = tuple(TensorSpec(role, value.shape, value.dtype) for role, value in operands.items())

    def graph() -> Graph:
        draft = Draft()
        inputs = [draft.declare(shape, dtype, name) for name, shape, dtype in specs]
        try:
            return draft.graph(inputs, build(draft))
        except InvalidGraphError as error:
            raise InputError(*error.args) from None

    opened = shared_device(device)
    if any(0 in spec.shape for spec in specs):  # no row has a key
        filled = [np.full(shape, -math.inf if name == "lse" else 0, dtype) for name, shape, dtype in graph().outputs]
        return list(map(opened.tensor, filled)) if isinstance(lead, Tensor) else filled
    program = opened._programs.get((key, specs), lambda: program_of(graph(), opened, optimize=False))
    if not isinstance(lead, Tensor):
        return list(program.run(operands).values())
    out = {name: opened.empty(shape, dtype) for name, shape, dtype in program.outputs}
    return list(program.submit(operands, out).result().values())
