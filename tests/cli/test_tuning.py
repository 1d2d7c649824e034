"""`vkaccel tune`, and the hardware report."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import vkaccel
from tests.support import matmul_graph
from vkaccel.cli import commands, main
from vkaccel.diagnostics import report, tuning
from vkaccel.diagnostics.benchmarks import benchmarks
from vkaccel.diagnostics.selftest import Outcome
from vkaccel.lowering import lower

GRAPH = matmul_graph(1, 40, 24, 70)


def test_tuning_rejects_a_wrong_candidate_and_later_devices_use_the_winner(selector, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VKACCEL_CACHE_DIR", str(tmp_path / "cache"))
    GRAPH.save(tmp_path / "m.tosa")
    ((site, (names, _)),) = lower(GRAPH, vkaccel.Device(selector).limits).choices.items()
    broken, fastest, picked = names[1], names[2], []

    def planted(graph, limits, *options):
        picked.append(limits.tuned.get(site))
        plan = lower(graph, limits, *options)
        return replace(plan, stages=(plan.stages[0]._replace(dispatches=()),)) if picked[-1] == broken else plan

    def clocked(*arguments):
        return [row | {"seconds": 1 if picked[-1] == fastest else 2} for row in profile(*arguments)]

    profile = tuning.profile
    monkeypatch.setattr("vkaccel.compiler.lower", planted)
    monkeypatch.setattr(tuning, "profile", clocked)
    assert main(["tune", str(tmp_path / "m.tosa"), "--seconds", "0", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["sites"][0]["winner"], found["sites"][0]["seconds"][broken]) == (fastest, None)

    limits = vkaccel.Device(selector).limits
    kernels = [lower(GRAPH, each).dispatches[0].kernel for each in (limits, replace(limits, tuned={}))]
    assert limits.tuned == {site: fastest} and kernels[0] != kernels[1]
    for damage in (b"\xff{", b"[1]", json.dumps({site: "gone"}).encode()):
        Path(found["saved_to"]).write_bytes(damage)
        assert lower(GRAPH, vkaccel.Device(selector).limits).dispatches[0].kernel == kernels[1]


def test_the_report(selector, tmp_path, monkeypatch):
    outcomes = [Outcome("one", ("identity",), "numpy", True), Outcome("two", ("move",), "host", False)]
    monkeypatch.setattr(commands, "run_selftest", lambda _: outcomes)
    monkeypatch.setattr(report, "benchmarks", lambda device: [next(benchmarks(device))])
    assert main(["selftest", "--report", str(tmp_path / "report.json")]) == 1
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["kernels"]["identity"], saved["kernels"]["move"], saved["failures"][0]["case"]) == (
        "pass",
        "FAIL",
        "two",
    )
    (row,) = saved["benchmarks"]
    assert row["share"] == pytest.approx(row["flops"] / row["seconds"] / saved["ceilings"]["flops"])
    assert main(["selftest", "--report", str(tmp_path / "absent" / "report.json")]) == 1
