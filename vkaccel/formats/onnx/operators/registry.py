"""The table of translators.

A translator takes a node's inputs by position, with None for one that is left out, and its attributes by name. One
with a parameter `call` gets a Call there. It returns the results, or None to have the operator's function expanded.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

from vkaccel.formats.onnx.protos import Body, Node
from vkaccel.formats.onnx.values import Value
from vkaccel.graph.dtypes import FP32

Translator: TypeAlias = Callable[..., Value | Sequence[Value | None] | None]
Function = TypeVar("Function", bound=Translator)
Arguments = ParamSpec("Arguments")

TRANSLATORS: dict[str, Translator] = {}


class Call(NamedTuple):
    node: Node
    inline: Callable[[Body, Sequence[Value | None]], list[Any]]  # translates a subgraph, and gives its outputs

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])


def translates(*kinds: str) -> Callable[[Function], Function]:
    def register(translator: Function) -> Function:
        TRANSLATORS.update(dict.fromkeys(kinds, translator))
        return translator

    return register


def widened(x: Value) -> Value:
    return x.cast(FP32) if x.is_float and x.dtype.itemsize < 4 else x


def in_fp32(translator: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For one that takes several steps: narrow floats are widened, and the result is rounded once."""

    @wraps(translator)
    def wrapper(*inputs: Arguments.args, **attributes: Arguments.kwargs) -> Value:
        first, wide = inputs[0], [widened(x) if isinstance(x, Value) else x for x in inputs]
        assert isinstance(first, Value)
        return translator(*wide, **attributes).cast(first.dtype)  # type: ignore[arg-type]

    return wrapper


def chosen(options: dict[Any, Any], name: str, value: object) -> Any:
    if value not in options:
        raise ValueError(f"{name} is {value!r}, but must be one of {list(options)}")
    return options[value]
