"""The form of an operator's rule, and how one use of the operator is matched against it."""

import math
import operator as builtin
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vkaccel.errors import InputError, InvalidGraphError, UnsupportedError
from vkaccel.graph import dtypes as t
from vkaccel.graph.arrays import converted
from vkaccel.graph.ir import Graph, Operator
from vkaccel.plan.specs import Array, DType, Shape, TensorSpec

Typing: TypeAlias = Mapping[str, Any]  # values for a rule's type variables, and for the attributes that go with them

REQUIRED: Any = ...  # the default of an attribute that has none
FIXED_TYPES = {"bool": t.BOOL, "int8": t.INT8, "int32": t.INT32, "shape": t.INT48}

# An attribute's name settles what it holds. A choice's number in a TOSA file is its position here, from 1.
CHOICES = {
    "nan_mode": ("PROPAGATE", "IGNORE"),
    "mode": ("NEAREST", "BILINEAR"),
    "causal": ("top_left", "bottom_right"),
    "rounding_mode": ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"),
}
ATTRIBUTE_KINDS = {
    name: kind
    for kind, names in {
        "integer": "axis",
        "number": "scale",
        "integers": "kernel stride pad out_pad dilation perms",
        "flag": "local_bound inverse round scale32 per_channel input_unsigned output_unsigned spelled_out",
        "choice": " ".join(CHOICES),
        "dtype": "acc_type",
        "element": "min_val max_val",
        "graph": "then_graph else_graph cond_graph body_graph",
        "text": "name operator_name domain_name",
        "bytes": "implementation_attrs",
    }.items()
    for name in names.split()
}


class Role(NamedTuple):
    name: str
    type: str  # a type variable, a key of FIXED_TYPES, "real" for any of REALS, or "any"
    many: bool
    constant: bool
    default: int | None


@dataclass(frozen=True)
class Rule:
    """`signature` reads "role:type ... -> type ...".

    `*` before a role takes any number of tensors. `!` after it wants a constant, and `=0` or `=1` gives a default.
    """

    signature: str
    typings: Sequence[Typing]  # the builder's default comes first
    # Checks the ERROR_IF conditions. It gives the results' shape, or the results if the signature lists none.
    infer: Callable[["Call"], Shape | list[TensorSpec]]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # with their defaults, in the order of TOSA's schema
    faults: int = 0  # the kinds of bad value that a run can meet
    custom: bool = False  # TOSA lacks it, so files hold it as CUSTOM

    @cached_property
    def roles(self) -> list[Role]:
        words = re.findall(r"(\*?)(\w+):(\w+)(!?)=?(\d?)", self.signature)
        return [
            Role(name, kind, bool(many), bool(constant), int(default) if default else None)
            for many, name, kind, constant, default in words
        ]

    @cached_property
    def results(self) -> list[str]:
        return self.signature.partition("->")[2].split()

    def roles_for(self, count: int) -> list[Role] | None:
        """The role of each of `count` operands; None if the operator cannot have that many."""
        single = [role for role in self.roles if not role.many]
        roles = single + [role for role in self.roles if role.many] * (count - len(single))
        return roles if len(roles) == count else None


def dtype_of(type_name: str, typing: Typing) -> DType:
    return FIXED_TYPES[type_name] if type_name in FIXED_TYPES else typing[type_name]


def matching_typings(rule: Rule, operator: Operator, operands: Sequence[tuple[Role, TensorSpec]]) -> Sequence[Typing]:
    """Those that fit the operands, and the attributes that are set."""
    typings = rule.typings
    for role, spec in operands:
        if role.type == "real" and spec.dtype not in t.REALS:
            raise InvalidGraphError(f"{operator}: {role.name} is {spec}, but must be {t.names(t.REALS)}")
        if role.type not in ("any", "real"):
            allowed = tuple(dict.fromkeys(dtype_of(role.type, typing) for typing in typings))
            typings = [typing for typing in typings if dtype_of(role.type, typing) == spec.dtype]
            if not typings:
                raise InvalidGraphError(f"{operator}: {role.name} is {spec}, but must be {t.names(allowed)}")
    for name, value in operator.attributes.items():
        if name in typings[0] and value is not None:
            options = ", ".join(dict.fromkeys(str(typing[name]) for typing in typings))
            typings = [typing for typing in typings if typing[name] == value]
            if not typings:
                raise InvalidGraphError(f"{operator}: {name} is {value}, but must be {options} for these operands")
    return typings


@dataclass(frozen=True)
class Call:
    """One use of an operator, as its rule sees it."""

    operator: Operator
    roles: Sequence[Role]
    operands: Sequence[TensorSpec]
    constants: Mapping[str, Array]
    variables: Mapping[str, Array]

    def __getitem__(self, attribute: str) -> Any:
        return self.operator.attributes[attribute]

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise InvalidGraphError(f"{self.operator}: {problem}")

    def operand(self, role: str) -> TensorSpec:
        return next(spec for own, spec in zip(self.roles, self.operands, strict=True) if own.name == role)

    def shape(self, role: str, rank: int) -> Shape:
        spec = self.operand(role)
        self.require(len(spec.shape) == rank, f"{role} must have rank {rank}, but is {spec}")
        return spec.shape

    def known(self, role: str, length: int | None) -> list[Any]:
        """The values of a vector; none if it is not constant."""
        spec, (found,) = self.operand(role), self.shape(role, 1)
        self.require(length in (None, found), f"{role} must have {length} values, but is {spec}")
        return list(self.constants[spec.name].tolist()) if spec.name in self.constants else []

    def values(self, role: str, length: int | None = None) -> list[Any]:
        """The elements of a vector that the result's shape depends on."""
        values, name = self.known(role, length), self.operand(role).name
        if name not in self.constants:
            raise not_constant(self.operator, role, name)
        return values

    def integers(self, attribute: str, length: int, least: int, most: int) -> tuple[int, ...]:
        values: tuple[int, ...] = self[attribute]
        self.require(len(values) == length, f"{attribute} must have {length} values, but is {list(values)}")
        inside = all(least <= value <= most for value in values)
        self.require(inside, f"{attribute} is {list(values)}, but each must be from {least} to {most}")
        return values


def not_constant(operator: Operator, role: str, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{operator}: {role} ({name!r}) is known only at run time; make it a CONST or pass constants="
    )


def as_attribute(kind: str, name: str, value: Any, element: DType) -> Any:
    """`value` as an Operator holds it. `element` is the dtype of the first operand."""
    if value is REQUIRED:
        raise InputError(f"{kind} needs {name}=")
    if value is None and name in ("acc_type", "causal", "scale"):
        return None
    try:
        match ATTRIBUTE_KINDS[name]:
            case "integer":
                return builtin.index(value)
            case "integers":
                return tuple(map(builtin.index, value))
            case "number" if math.isfinite(converted(value, t.FP32, name).item()):
                return float(np.asarray(value).item())
            case "flag" if value in (False, True):
                return bool(value)
            case "choice" if isinstance(value, str) and value in CHOICES[name]:
                return value
            case "dtype":
                return t.as_dtype(value)
            case "element":
                return converted(value, element, name).item()
            case "graph" if isinstance(value, Graph):
                return value
            case "text" if isinstance(value, str):
                return value
    except (TypeError, ValueError):
        pass
    wanted = " or ".join(CHOICES[name]) if name in CHOICES else ATTRIBUTE_KINDS[name]
    raise InputError(f"{kind} cannot take {name}={value!r}; it wants {wanted}")
