"""Rewrites the tables in docs/operators.md and docs/onnx.md. Usage: python -m scripts.operator_table"""

from itertools import groupby
from pathlib import Path

from vkaccel.formats.onnx.operators import FAMILIES, TRANSLATORS
from vkaccel.graph import dtypes
from vkaccel.graph.rules import PUBLIC_RULES
from vkaccel.graph.signatures import REQUIRED, Rule, dtype_of

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
ONNX_PAGE, ONNX_HEADING = PAGE.with_name("onnx.md"), "| Family | Operators |\n|---|---|\n"
HEADING = "| Operators | Operands | Attributes | Types |\n|---|---|---|---|\n"
NAMES = {
    dtype: str(dtype).replace("float", "fp").replace("bfp", "bf").replace("int64", "int48") for dtype in dtypes.ALL
}


def cells(rule: Rule) -> str:
    defaults = {None: "", 0: "=0", 1: "=1"}
    operands = (f"{'*' * role.many}{role.name}{defaults[role.default]}{'†' * role.constant}" for role in rule.roles)
    attributes = (name if value is REQUIRED else f"{name}={value}" for name, value in rule.attributes.items())
    results: dict[str, dict[str, None]] = {}
    for typing in filter(None, rule.typings):
        given = "×".join(dict.fromkeys(NAMES[typing[key]] for key in "TW" if key in typing))
        results.setdefault(given, {})[NAMES[dtype_of((rule.results or ["T"])[0], typing)]] = None
    types = (given if list(found) == [given] else f"{given} → {'/'.join(found)}" for given, found in results.items())
    return " | ".join(
        ", ".join(column).replace("*", r"\*") for column in (operands, attributes, list(types) or ["any"])
    )


def page() -> str:
    kinds = sorted(PUBLIC_RULES, key=lambda kind: (cells(PUBLIC_RULES[kind]), kind))
    rows = sorted(
        f"| {', '.join(group)} | {row} |\n" for row, group in groupby(kinds, lambda kind: cells(PUBLIC_RULES[kind]))
    )
    return PAGE.read_text("utf-8").partition(HEADING)[0] + HEADING + "".join(rows)


def onnx_page() -> str:
    kinds = {
        title: sorted(kind for kind, translator in TRANSLATORS.items() if translator.__module__ == module.__name__)
        for title, module in FAMILIES.items()
    }
    assert sum(map(len, kinds.values())) == len(TRANSLATORS)
    rows = (f"| {title} | {', '.join(group)} |\n" for title, group in kinds.items())
    return ONNX_PAGE.read_text("utf-8").partition(ONNX_HEADING)[0] + ONNX_HEADING + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    ONNX_PAGE.write_text(onnx_page(), "utf-8")
