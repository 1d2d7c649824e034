"""vkaccel's own operators, which a TOSA file holds as CUSTOM, with their attributes as a JSON object."""

import json
from dataclasses import replace

from vkaccel.errors import InputError, InvalidGraphError, UnsupportedError
from vkaccel.graph.dtypes import FP32
from vkaccel.graph.ir import Operator
from vkaccel.graph.rules import RULES
from vkaccel.graph.signatures import as_attribute

DOMAIN = "vkaccel"
_OWN = {kind: rule for kind, rule in RULES.items() if rule.custom}


def wrapped(operator: Operator) -> Operator:
    if operator.kind not in _OWN:
        return operator
    settings = json.dumps(dict(operator.attributes)).encode()
    attributes = {"operator_name": operator.kind, "domain_name": DOMAIN, "implementation_attrs": settings}
    return replace(operator, kind="CUSTOM", attributes=attributes)


def unwrapped(operator: Operator) -> Operator:
    if operator.attributes.get("domain_name") != DOMAIN or operator.attributes["operator_name"] not in _OWN:
        return operator
    operator, stored = replace(operator, kind=operator.attributes["operator_name"]), operator.attributes
    defaults = _OWN[operator.kind].attributes
    try:
        settings = {**defaults, **json.loads(stored["implementation_attrs"] or "{}")}
        attributes = {name: as_attribute(operator.kind, name, settings[name], FP32) for name in defaults}
    except (ValueError, TypeError, RecursionError, InputError) as error:
        raise InvalidGraphError(f"{operator}: its attributes are not a JSON object that suits it: {error}") from error
    if unknown := sorted(settings.keys() - defaults.keys()):
        raise UnsupportedError(f"{operator}: this version does not know the attributes {unknown}; upgrade vkaccel")
    return replace(operator, attributes=attributes)
