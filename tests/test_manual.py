"""The manual's examples run, and its reference is whole."""

import re
from pathlib import Path

import pytest

from pytest_recbench.hooks.marker import _BENCHMARK_ARGUMENTS
from pytest_recbench.metrics import METRICS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/writing.md", "docs/torchrec.md"])
def test_examples_run(project, page):
    source = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    project.write("test_page.py", source)
    run = project.run("--recbench-gate=exact").succeeded()
    assert len(run.cases) >= source.count("def test_") > 0
    assert {case.outcome for case in run.cases.values()} == {"passed"}


def test_the_reference_names_every_option_argument_and_metric(project):
    options = set(re.findall(r"--recbench-[a-z-]+[a-z]\b(?!-)", project.run("--help").output))
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert len(options) > 10
    assert [
        n for n in (*options, *_BENCHMARK_ARGUMENTS, *METRICS) if f"`{n}" not in reference
    ] == []
