"""The Python in the docs runs as it stands."""

import re

import pytest

from scripts import operator_table
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, snippets in SNIPPETS.items() if snippets])
def test_snippets(page, selector, tmp_path):
    done = run_python("\n".join([f"import os; os.chdir({str(tmp_path)!r})", *SNIPPETS[page]]))
    assert (done.returncode, done.stderr) == (0, "")


def test_demo(selector):
    done = run_python((ROOT / "examples" / "demo.py").read_text("utf-8"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "Check:  passed" in done.stdout


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text("utf-8") == operator_table.page(), "run `python -m scripts.operator_table`"
