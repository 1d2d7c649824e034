"""The table of translators.

A translator takes a node's inputs by position, with None for one that is left out, and its attributes by name. One
with a parameter `call` gets a Call there. It returns the results, or None to have the operator's function expanded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from vkaccel.formats.onnx.protos import Body, Node
from vkaccel.formats.onnx.values import Value
from vkaccel.graph.dtypes import BF16, FP16, FP32
from vkaccel.plan.specs import DType

Translator: TypeAlias = Callable[..., Value | Sequence[Value | None] | None]
Function = TypeVar("Function", bound=Translator)

TRANSLATORS: dict[str, Translator] = {}


class Call(NamedTuple):
    node: Node
    inline: Callable[[Body, Sequence[Value | None]], list[Any]]  # translates a subgraph, and gives its outputs
    rounds_results: bool  # all that read the results round them first

    def sum_type(self, factor: DType) -> DType:
        """The type for the result of a matmul or a convolution."""
        return FP32 if factor in (FP16, BF16) and not self.rounds_results else factor

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])


def translates(*kinds: str) -> Callable[[Function], Function]:
    def register(translator: Function) -> Function:
        TRANSLATORS.update(dict.fromkeys(kinds, translator))
        return translator

    return register


def chosen(options: dict[Any, Any], name: str, value: object) -> Any:
    if value not in options:
        raise ValueError(f"{name} is {value!r}, but must be one of {list(options)}")
    return options[value]
