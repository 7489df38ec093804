"""Every kind of report file, by name."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.files import write_report
from pytest_recbench.report.outcome import BenchmarkOutcome
from pytest_recbench.report.results_file import render_results


def render(kind: str, outcomes: Sequence[BenchmarkOutcome], problems: Sequence[str]) -> str:
    return render_results(outcomes, problems)


def write_reports(
    reports: Sequence[tuple[str, Path]],
    outcomes: Sequence[BenchmarkOutcome],
    problems: Sequence[str],
) -> list[str]:
    """Returns what went wrong. One file that cannot be written does not cost the others."""
    failures = []
    for kind, path in reports:
        try:
            write_report(path, render(kind, outcomes, problems))
        except OSError as error:
            failures.append(f"cannot write the results to {path}: {error}")
    return failures
