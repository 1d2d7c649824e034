"""The harness passes what is right, and fails each planted defect."""

import numpy as np
import pytest

import vkaccel
from tests.conformance import judge, runner, suite
from tests.reference import tool
from vkaccel.lowering.formula import Number, step
from vkaccel.lowering.operators import elementwise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tool("bin")
    folder = tmp_path_factory.mktemp("conformance")
    suite.generate(folder / "tests", ["maximum"])
    return folder


def failures(folder, device, part):
    cases = [case for case in suite.cases(folder / "tests") if part in case.name]
    assert cases
    for case in cases:
        case.prepare(folder / "data" / case.name)
    return [problem for case in cases if (problem := judge.judge(case, folder / "data" / case.name, device))]


def test_defects_are_caught(folder, device, monkeypatch):
    right = elementwise.FORMULAS["MAXIMUM"]
    defects = {
        "f32_fs_modeP": lambda node, operands: step("FLOAT_MAX_NUMBER", *operands),  # ignores nan_mode
        "f32_fs_modeI": lambda node, operands: step("XOR", right(node, operands), Number(1)),  # one bit off
    }
    for part, defect in defects.items():
        assert not failures(folder, device, part)
        with monkeypatch.context() as patch:
            patch.setitem(elementwise.FORMULAS, "MAXIMUM", defect)
            assert "non-compliant" in failures(folder, device, part)[0]

    with monkeypatch.context() as patch:  # writes nothing
        patch.setattr(elementwise, "evaluate", lambda *_: None)
        assert failures(folder, device, "f32_fs_modeP")

    assert not failures(folder, device, "ERRORIF")
    with monkeypatch.context() as patch:  # lets a bad shape through
        patch.setattr(vkaccel.graph.validate, "_check_operator", lambda *_: None)
        assert "it ran" in failures(folder, device, "DimensionMismatch")[0]


def test_a_run_fails_on_a_wrong_result_and_resumes(folder, selector, capsys):
    case = next(case for case in suite.cases(folder / "tests") if "i32" in case.name and not case.negative)
    arguments = [f"^{case.name}$", "--folder", str(folder), "--jobs", "1", "--keep-data"]
    case.prepare(folder / "data" / case.name)
    expected = folder / "data" / case.name / case.description["ofm_file"][0]
    np.save(expected, np.load(expected) ^ 1)
    assert runner.main(arguments) == 1
    np.save(expected, np.load(expected) ^ 1)
    assert runner.main(arguments) == 0
    expected.unlink()  # a test that has passed is not run again
    assert runner.main(arguments) == 0
    assert runner.main(["no such test", *arguments[1:]]) == 1
    assert capsys.readouterr().out.count("FAILED") == 1
