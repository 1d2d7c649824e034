"""The checked-in SPIR-V modules. `make shaders` builds everything else in this folder from shaders/."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

_FOLDER = Path(__file__).parent


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    features: frozenset[str]  # the optional Vulkan features that it needs
    bindings: tuple[Literal["parameters", "storage", "texels"], ...]
    constants: Mapping[str, int]  # specialization constant IDs, by name
    parameters: Mapping[str, int]  # the words that each takes in the uniform block, in order

    def code(self) -> bytes:
        return (_FOLDER / f"{self.name}.spv").read_bytes()


@cache
def modules() -> Mapping[str, Module]:
    index = json.loads((_FOLDER / "index.json").read_bytes())
    return {
        name: Module(
            name, frozenset(entry["features"]), tuple(entry["bindings"]), entry["constants"], entry["parameters"]
        )
        for name, entry in index.items()
    }


@cache
def codes() -> Mapping[str, int]:
    """The shaders' OP_, TYPE_, ACCESS_ and MAX_ constants."""
    return dict(json.loads((_FOLDER / "codes.json").read_bytes()))
