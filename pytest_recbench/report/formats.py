"""Every kind of report file, by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_recbench.files import write_report
from pytest_recbench.report import exports
from pytest_recbench.report.html import render_html
from pytest_recbench.report.junit import render_junit
from pytest_recbench.report.markdown import render_markdown
from pytest_recbench.report.outcome import BenchmarkOutcome
from pytest_recbench.report.results_file import render_results

_RENDERERS: dict[str, Callable[[Sequence[BenchmarkOutcome], Sequence[str]], str]] = {
    "json": render_results,
    "markdown": render_markdown,
    "html": render_html,
    "junit": render_junit,
    "pytest-benchmark": lambda outcomes, _: exports.for_pytest_benchmark(outcomes),
    "bencher": lambda outcomes, _: exports.for_bencher(outcomes),
    "github-action-benchmark": lambda outcomes, _: exports.for_github_action(outcomes, "lower"),
    "github-action-benchmark-bigger": lambda each, _: exports.for_github_action(each, "higher"),
}


def write_reports(
    reports: Sequence[tuple[str, Path]],
    outcomes: Sequence[BenchmarkOutcome],
    problems: Sequence[str],
) -> list[str]:
    """Returns what went wrong. One file that cannot be written does not cost the others."""
    failures = []
    for kind, path in reports:
        try:
            write_report(path, _RENDERERS[kind](outcomes, problems))
        except (OSError, ImportError) as error:
            failures.append(f"cannot write the results to {path}: {error}")
    return failures
