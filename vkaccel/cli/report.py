"""Prints results. Names and paths are users' text, so they never act as markup or as terminal codes."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from vkaccel.diagnostics.timing import duration
from vkaccel.diagnostics.tuning import Finding
from vkaccel.plan.specs import TensorSpec
from vkaccel.runtime.device import devices


def printable(text: str) -> str:
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def print_line(text: str) -> None:
    print(printable(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def described(spec: TensorSpec) -> dict[str, object]:
    return {"name": spec.name, "dtype": str(spec.dtype), "shape": list(spec.shape)}


def dispatch_cells(step: Mapping[str, Any]) -> tuple[str, str, str]:
    return "+".join(step["operators"]) or "(an output)", step["result"], step["kernel"]


def print_profile(steps: Sequence[Mapping[str, Any]]) -> None:
    total, rows = sum(step["seconds"] for step in steps), []
    for number, step in enumerate(steps):
        amount, unit = (step["flops"], "GFLOP/s") if step["flops"] else (step["bytes"], "GB/s")
        time = step["seconds"]
        figures = (duration(time), f"{time / total:.1%}", f"{amount / time / 1e9:.1f} {unit}") if time else ()
        rows.append((number, *dispatch_cells(step), *figures))
    print_table(["#", "Operators", "Result", "Kernel", "Time", "Share", "Rate"], rows)
    print_line(f"Device time, one dispatch at a time: {duration(total)}")


def print_findings(findings: Sequence[Finding]) -> None:
    rows = []
    for site, default, winner, times in findings:
        cells = [cell for name in (default, winner) for cell in (name, duration(times.get(name) or 0))]
        rows.append((site, *cells, ", ".join(name for name, time in times.items() if time is None)))
    print_table(["Site", "Default", "Time", "Winner", "Time", "Rejected"], rows)


@contextmanager
def loading_progress(activity: str = "Compiling kernels") -> Iterator[Callable[[int, int], None]]:
    """A bar on stderr, if that is a terminal. It leaves no trace."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda done, total: bar.update(task, description=activity, completed=done, total=total)


def note_if_no_gpu() -> None:
    if all(info.kind == "cpu" for info in devices()):
        print(
            "vkaccel: only a CPU Vulkan driver was found. It is fine for tests, but slow; "
            "install your GPU's Vulkan driver to use the GPU.",
            file=sys.stderr,
        )
