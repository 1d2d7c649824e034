"""Whole networks: vkaccel on the TOSA file and on ONNX, and the peers on its ONNX form through ../shared/peers.

Run as a program, it times vkaccel on one network in a process of its own: networks.py FOLDER|FILE.onnx SECONDS
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from rich.table import Table

import vkaccel
from benchmarks.cpu_workers import spread_workers
from vkaccel.diagnostics.timing import duration, time_calls

ROOT = Path(__file__).resolve().parent.parent
SHARED, MADE = ROOT.parent / "shared", ROOT / ".tools" / "networks"
# Each with its folder, the peers that it is measured against, and how many times faster than their best it must be.
NETWORKS = {
    "resnet18": (MADE / "resnet18", None, 2.5),
    "resnet18_int8": (SHARED / "models" / "resnet18_int8", [], None),
    "minilm": (MADE / "minilm", None, 3),
    "face_detection": (SHARED / "models" / "face_detection", ["ncnn"], 2),
    "hand_landmark": (SHARED / "models" / "hand_landmark", ["ncnn"], 2),
}
AS_ONNX = {"resnet18": MADE / "resnet18.onnx", "minilm": MADE / "minilm_downloaded.onnx"}
PATIENCE = 90  # seconds
PEER_NAMES = {"webgpu": "ort_webgpu", "ggml": "ort_ggml"}  # in ../shared/peers


def measure(folder: Path, seconds: float) -> dict[str, float]:
    files = json.loads((folder / "desc.json").read_text())
    inputs = {name: np.load(folder / file) for name, file in zip(files["ifm_name"], files["ifm_file"], strict=True)}
    return timed(folder / "model.tosa", inputs, lambda: [np.load(folder / file) for file in files["ofm_file"]], seconds)


def measure_onnx(model: Path, seconds: float) -> dict[str, float]:
    def expected() -> list[np.ndarray]:
        import onnxruntime

        return onnxruntime.InferenceSession(model).run(None, inputs)

    inputs = dict(np.load(MADE / f"{model.stem.partition('_')[0]}.npz"))
    return timed(model, inputs, expected, seconds)


def timed(model: Path, inputs: dict, expected: Callable[[], list[np.ndarray]], seconds: float) -> dict[str, float]:
    load = vkaccel.load  # which imports it
    start = time.perf_counter()
    program = load(model)
    results = program.run(inputs)
    times = {
        "cold_s": time.perf_counter() - start,
        "warm_median_s": time_calls(partial(program.run, inputs), seconds).median,
    }
    for result, wanted in zip(results.values(), expected(), strict=True):
        np.testing.assert_allclose(result, wanted.astype(float), rtol=0, atol=1e-4 * np.abs(wanted).max())
    return times


def report(command: list, cache: str) -> dict:
    caches = {"MESA_SHADER_CACHE_DIR": cache, "VKACCEL_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=out, stderr=errors, env=os.environ | caches) as process:
            deadline = time.monotonic() + PATIENCE
            # Every runtime's driver threads get a core each.
            while process.poll() is None and time.monotonic() < deadline and not spread_workers(process.pid):
                time.sleep(0.05)
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                process.kill()
                return {"error": f"no result within {PATIENCE} s"}
        out.seek(0), errors.seek(0)
        last = (out.read().splitlines() or [""])[-1]
        return json.loads(last) if last.startswith("{") else {"error": errors.read()[-200:]}


def peer_report(peer: str, model: Path, cache: str, options: argparse.Namespace) -> dict | None:
    script, seconds = SHARED / "peers" / "peers.py", str(5 * options.seconds)
    found = report([options.peers_python, script, PEER_NAMES.get(peer, peer), model, "--seconds", seconds], cache)
    if found.get("on_vulkan") and found["max_rel_err"] < 1e-2:  # ncnn approximates GELU
        return found
    print(f"  {model.stem}: left out: {peer}: {found.get('error', 'wrong, or not on Vulkan')[:100]}", file=sys.stderr)
    return None


def compare(name: str, options: argparse.Namespace) -> dict[str, list[dict]]:
    """Each round starts every runtime from empty caches, and then vkaccel again from full ones."""
    folder, peers, _ = NETWORKS[name]
    peers, seconds = [peer for peer in options.peers if peers is None or peer in peers], str(5 * options.seconds)
    models, reports = {"": folder} | ({" from ONNX": AS_ONNX[name]} if name in AS_ONNX else {}), {}
    for _ in range(-(-options.rounds // 3)):
        for form, model in models.items():
            with tempfile.TemporaryDirectory() as cache:
                for run in ("vkaccel", "cached"):
                    if "error" in (
                        found := report([sys.executable, "-m", "benchmarks.networks", model, seconds], cache)
                    ):
                        raise RuntimeError(found["error"])
                    reports.setdefault(run + form, []).append(found)
        for peer in peers:
            with tempfile.TemporaryDirectory() as cache:
                if found := peer_report(peer, MADE / f"{name}.onnx", cache, options):
                    reports.setdefault(peer, []).append(found)
        times = {peer: reports[peer][0]["warm_median_s"] for peer in peers if peer in reports}
        peers = [peer for peer in times if peer == "ncnn" or times[peer] < 1.5 * min(times.values())]
    return reports


def networks(_: vkaccel.Device, options: argparse.Namespace) -> Table:
    caption = "A start is the load and the first result. ncnn's is without its conversion."
    headings = (
        "Network",
        "vkaccel",
        "Best peer",
        "Speed-up",
        "Target",
        "Cold start",
        "Cached start",
        "ncnn's cold start",
    )
    table = Table(*headings, box=None, caption=caption, caption_justify="left")
    for name in filter(re.compile(options.pattern).search, NETWORKS):
        reports = compare(name, options)
        warm = {run: statistics.median(each["warm_median_s"] for each in found) for run, found in reports.items()}
        start = {
            run: statistics.median(e["cold_s"] - e.get("convert_s", 0) for e in found) for run, found in reports.items()
        }
        peer, target = min(warm.keys() & set(options.peers), key=warm.get, default=None), NETWORKS[name][2]
        for form in (run.removeprefix("vkaccel") for run in reports if run.startswith("vkaccel")):
            ours, against = (warm[f"vkaccel{form}"] + warm[f"cached{form}"]) / 2, ["", "", ""]
            if peer:
                verdict = "met" if warm[peer] / ours >= target else "MISSED"
                against = [f"{peer} {duration(warm[peer])}", f"{warm[peer] / ours:.1f}x", f"{target:g}x {verdict}"]
            starts = (duration(start[run]) for run in (f"vkaccel{form}", f"cached{form}", "ncnn") if run in start)
            table.add_row(name + form, duration(ours), *against, *starts)
    return table


if __name__ == "__main__":
    print(
        json.dumps((measure_onnx if sys.argv[1].endswith(".onnx") else measure)(Path(sys.argv[1]), float(sys.argv[2])))
    )
