"""The subcommands."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import numpy as np
import typer

import vkaccel
from vkaccel.cli import arrays
from vkaccel.cli.models import Request, requested
from vkaccel.cli.report import (
    described,
    dispatch_cells,
    loading_progress,
    note_if_no_gpu,
    print_findings,
    print_json,
    print_line,
    print_profile,
    print_table,
)
from vkaccel.compiler import Options, checked
from vkaccel.diagnostics import profile as profiling
from vkaccel.diagnostics import tuning
from vkaccel.diagnostics.report import hardware_report
from vkaccel.diagnostics.selftest import selftest as run_selftest
from vkaccel.diagnostics.timing import duration, time_calls
from vkaccel.files import replacing
from vkaccel.graph.ir import Graph
from vkaccel.passes.folding import stand_ins
from vkaccel.plan.limits import TYPICAL_GPU
from vkaccel.plan.specs import Array, TensorSpec
from vkaccel.runtime.device import shared_device
from vkaccel.runtime.load import options_for, program_of

app = typer.Typer(
    help=vkaccel.__doc__,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or a .tosa file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Selector = Annotated[str | None, typer.Option("--device", help="An index, part of a name, or a UUID.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE.npy", help="An input, or an .npz of several. Repeatable."),
]
Constants = Annotated[
    list[str] | None, typer.Option("--constant", metavar="NAME=FILE.npy", help="An input to treat as a constant.")
]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=SIZE", help="A symbolic dimension's size. The default is 1.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Sum in a fixed order, so that devices agree bit for bit.")]
Memory = Annotated[
    str | None, typer.Option(metavar="device|shared|host", help="Keep inputs and outputs in Tensors in this memory.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print_line(vkaccel.__version__)
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def devices(as_json: Json = False) -> None:
    """List the Vulkan devices, best first."""
    found = vkaccel.devices()
    if as_json:
        print_json([asdict(info) for info in found])
    else:
        print_table(
            ["#", "Name", "Kind", "Memory", "Vulkan", "Driver", "UUID"],
            [
                (d.index, d.name, d.kind, f"{d.memory_bytes / 2**30:.1f} GiB", d.api_version, d.driver, d.uuid)
                for d in found
            ],
        )
    note_if_no_gpu()


@app.command()
def inspect(
    model: Model,
    inputs: Inputs = None,
    constants: Constants = None,
    dims: Dims = None,
    device: Annotated[str | None, typer.Option(help="Plan for this device, and not for a typical GPU.")] = None,
    as_json: Json = False,
) -> None:
    """Describe a model and its plan, or say why it cannot run. Needs no Vulkan."""
    request = requested(model, inputs, constants, dims, make_up=True)
    graph = request.graph()
    outputs = graph.outputs or request.model.outputs
    operators = dict(Counter(operator.kind for operator in graph.all_operators()).most_common())
    constant_bytes = sum(values.nbytes for values in graph.constants.values())
    limits = TYPICAL_GPU if device is None else vkaccel.Device(device).limits
    plan, obstacle = None, None
    try:
        plan = request.planner(Options(evaluate=stand_ins))(limits)
    except vkaccel.UnsupportedError as error:
        obstacle = str(error)
    steps = [profiling.described(dispatch) for dispatch in plan.dispatches] if plan else []
    totals = profiling.summary(plan) if plan else {}

    if as_json:
        ports = {"inputs": list(map(described, graph.inputs)), "outputs": list(map(described, outputs))}
        facts = {"operators": operators, "constant_bytes": constant_bytes, "unsupported": obstacle}
        print_json(ports | facts | {"plan": plan and totals | {"steps": steps}})
        return
    if steps:
        print_table(
            ["#", "Operators", "Result", "Kernel"], [(n, *dispatch_cells(step)) for n, step in enumerate(steps)]
        )
        print_line("")
    roles = [("input", spec) for spec in graph.inputs] + [("output", spec) for spec in outputs]
    print_table(["", "Name", "Type", "Shape"], [(role, *described(spec).values()) for role, spec in roles])
    print_line(f"Operators: {', '.join(f'{count} {kind}' for kind, count in operators.items()) or 'none'}")
    print_line(f"Constants: {len(graph.constants):,}, of {constant_bytes:,} bytes")
    if totals:
        print_line(f"Plan: {', '.join(f'{name} {count:,}' for name, count in totals.items())}".replace("_", " "))
    if not graph.outputs:
        print_line("That is as far as a size that the device computes. The rest is planned in the first run.")
    print_line(f"Supported: no; {obstacle}" if obstacle else "Supported: yes")


@app.command()
def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(metavar="OUT.npz", help="Where to save the outputs.")] = None,
    constants: Constants = None,
    device: Selector = None,
    strict: Strict = False,
    memory: Memory = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    as_json: Json = False,
) -> None:
    """Run a model once."""
    output = output and _destination(output, model, inputs, constants)
    request = requested(model, inputs, constants, None, make_up=False)
    program = _load(request, request.given, device, strict)
    results = _runner(program, request.given, memory, timeout)()
    results = {name: np.asarray(values) for name, values in results.items()}
    if output is not None:
        arrays.write(output, results)
    summaries = [described(TensorSpec(name, x.shape, x.dtype)) | _summary(x) for name, x in results.items()]
    if as_json:
        print_json({"device": program.device.info.name, "outputs": summaries, "saved_to": output and str(output)})
    else:
        print_table(["Output", "Type", "Shape", "Min", "Max", "Not finite"], [list(row.values()) for row in summaries])
        print_line(f"Saved to {output}" if output else "Add --output OUT.npz to save the values.")
    note_if_no_gpu()


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    constants: Constants = None,
    dims: Dims = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to repeat the run.")] = 2.0,
    device: Selector = None,
    strict: Strict = False,
    memory: Memory = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the device's time for each dispatch.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="OUT.json", help="Profile, and save a Perfetto trace.")] = None,
    as_json: Json = False,
) -> None:
    """Time a model, from arrays in to arrays out. Inputs that are not given are random."""
    trace, start = trace and _destination(trace, model, inputs, constants), perf_counter()
    request = requested(model, inputs, constants, dims, make_up=True)
    read_seconds, values = perf_counter() - start, request.inputs()
    start = perf_counter()
    program = _load(request, values, device, strict)
    load_seconds = read_seconds + perf_counter() - start
    call = _runner(program, values, memory)
    start = perf_counter()
    call()
    first_run = perf_counter() - start
    warm = time_calls(call, seconds)

    steps = []
    if profile or trace:
        plan = request.planner(options_for(program.device, strict), program._measure(values)[1])(program.device.limits)
        steps = profiling.profile(program.device, plan, values, seconds)
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(profiling.trace(steps)).encode())

    times = {"load": load_seconds, "first_run": first_run, "median": warm.median, "fastest": warm.fastest}
    if as_json:
        facts = {"device": program.device.info.name, "runs": warm.calls, **({"profile": steps} if steps else {})}
        print_json(facts | {f"{name}_seconds": time for name, time in times.items()})
    else:
        if steps:
            print_profile(steps)
        print_line(f"{warm.calls:,} runs on {program.device.info.name}")
        print_table([name.replace("_", " ").capitalize() for name in times], [list(map(duration, times.values()))])
    note_if_no_gpu()


@app.command()
def tune(
    model: Model,
    inputs: Inputs = None,
    constants: Constants = None,
    dims: Dims = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each candidate.")] = 1.0,
    device: Selector = None,
    as_json: Json = False,
) -> None:
    """Find a model's fastest kernels on your device, and remember them. Inputs that are not given are random."""
    request = requested(model, inputs, constants, dims, make_up=True)
    source, values = checked(request.model), request.inputs()
    with vkaccel.Device(device) as opened, loading_progress("Timing candidates") as progress:
        contents = None if isinstance(source, Graph) else program_of(source, opened)._measure(values)[1]
        findings = tuning.tune(opened, request.planner(options_for(opened), contents), values, seconds, progress)
        path = tuning.remember(opened, findings)
    if as_json:
        print_json({"device": opened.info.name, "sites": [finding._asdict() for finding in findings], "saved_to": path})
    elif findings:
        print_findings(findings)
        print_line(f"Saved to {path}")
    else:
        print_line("This model has nothing to tune.")
    note_if_no_gpu()


@app.command()
def selftest(
    device: Selector = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also run benchmarks, and save all as JSON.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check every kernel variant, in every memory domain, on your device."""
    # The file is opened first, so that a bad path costs no wait.
    with replacing(arrays.expanded(report)) if report else nullcontext() as file, vkaccel.Device(device) as opened:
        outcomes = list(run_selftest(opened))
        if file is not None:
            file.write(json.dumps(hardware_report(opened, outcomes), indent=1).encode())
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if as_json:
        print_json({"device": asdict(opened.info), "passed": not failed, "checks": list(map(asdict, outcomes))})
    else:
        checks = Counter(kernel for outcome in outcomes for kernel in outcome.kernels)
        failures = Counter(kernel for outcome in failed for kernel in outcome.kernels)
        print_table(["Kernel", "Checks", "Failed"], [(name, checks[name], failures[name]) for name in sorted(checks)])
        for outcome in failed:
            print_line(f"FAILED: {outcome.case} with {' and '.join(outcome.kernels)}, in {outcome.memory} memory")
        print_line(f"{len(outcomes) - len(failed)} of {len(outcomes)} checks passed on {opened.info.name}")
    note_if_no_gpu()
    if failed:
        raise typer.Exit(1)


def _load(request: Request, inputs: dict[str, Array], device: str | None, strict: bool) -> vkaccel.Program:
    source = checked(request.model)  # a fault in the model comes before the lack of a device
    with loading_progress() as progress:
        program = program_of(source, shared_device(device), strict, progress=progress)
        program._choose(inputs)  # which compiles the plan for these shapes
    return program


def _destination(path: Path, model: Path, *options: list[str] | None) -> Path:
    path = arrays.expanded(path)
    for source in (model, *arrays.paths_in([option for group in options for option in group or ()])):
        if os.path.realpath(path) == os.path.realpath(source):
            role = "the model" if source is model else "an input"
            raise vkaccel.InputError(f"that would overwrite {role}, {str(source)!r}; name another file")
    return path


def _runner(
    program: vkaccel.Program, inputs: dict[str, Array], memory: str | None, timeout: float | None = None
) -> Callable[[], dict[str, Any]]:
    if memory is None:
        return lambda: program.run(inputs, timeout=timeout)
    tensors = {name: program.device.tensor(values, memory) for name, values in inputs.items()}
    out = {name: program.device.empty(shape, dtype, memory) for name, shape, dtype in program.output_specs(inputs)}
    return lambda: program.submit(tensors, out).result(timeout)


def _summary(values: Array) -> dict[str, float | int | None]:
    """The range is of the finite values, which is also all that JSON can hold."""
    with np.errstate(invalid="ignore"):
        finite = values[np.isfinite(values)]
    low, high = (float(f"{float(end(finite)):.9g}") if finite.size else None for end in (np.min, np.max))
    return {"min": low, "max": high, "not_finite": math.prod(values.shape) - finite.size}
