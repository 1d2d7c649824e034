"""A sample of ONNX's official node tests, by name. Each is in every supported release of onnx, and must pass."""

from pathlib import Path

from tests.onnx import node_suite

NAMES = Path(__file__).with_name("node_sample.txt").read_text("utf-8").split()


def test_a_sample_of_the_official_node_tests(selector):
    """It is one test because each process that runs a case must first build them all."""
    outcomes = {name: node_suite.outcome(name) for name in NAMES}
    assert not {name: outcome for name, outcome in outcomes.items() if outcome != ("passed", "")}
