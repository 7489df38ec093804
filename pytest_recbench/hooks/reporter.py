"""Gathers what each benchmark's report carries, and ends the run with the summary."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_recbench.hooks.options import SETTINGS

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from pytest_recbench.report.outcome import BenchmarkOutcome

# The attribute of a test report that holds a BenchmarkOutcome as JSON, which xdist can carry.
REPORT_ATTRIBUTE = "recbench_outcome"
JOB_FOLLOWER = pytest.StashKey[bool]()


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._outcomes: dict[tuple[str, object], BenchmarkOutcome] = {}
        self._problems: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, REPORT_ATTRIBUTE, None):
            from pytest_recbench.report.outcome import BenchmarkOutcome

            # A rerun replaces the earlier try. With `--dist each`, every worker has its own.
            runs_everywhere = self._config.getoption("dist", "no") == "each"
            worker = getattr(report, "node", None) if runs_everywhere else None
            self._outcomes[report.nodeid, worker] = BenchmarkOutcome.from_json(text)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = self._settings
        if self._config.option.collectonly or not (settings.require or settings.json):
            return
        from pytest_recbench.report.requirements import unmet_requirements
        from pytest_recbench.report.results_file import write_results

        outcomes = list(self._outcomes.values())
        self._problems = unmet_requirements(outcomes, settings.require)
        if settings.json and JOB_FOLLOWER not in self._config.stash:
            try:
                write_results(settings.json, outcomes)
            except OSError as error:
                self._problems.append(f"cannot write the results to {settings.json}: {error}")
        if self._problems and session.exitstatus in (
            pytest.ExitCode.OK,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if (self._outcomes or self._problems) and JOB_FOLLOWER not in self._config.stash:
            from pytest_recbench.report.summary import write_summary

            write_summary(terminalreporter, list(self._outcomes.values()), self._problems)
