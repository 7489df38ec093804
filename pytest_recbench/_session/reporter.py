"""Gathers what each benchmark's report carries, and ends the run with the summary and the files."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_recbench._core.options import SETTINGS

if TYPE_CHECKING:
    from pytest_recbench._core.pytest_internals import TerminalReporter
    from pytest_recbench._judge.outcome import BenchmarkOutcome

# The attribute of a test report that holds a BenchmarkOutcome as JSON, which xdist can carry.
REPORT_ATTRIBUTE = "recbench_outcome"
JOB_FOLLOWER = pytest.StashKey[bool]()

_ORDERLY_ENDS = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)


class Reporter:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._outcomes: dict[tuple[str, object], BenchmarkOutcome] = {}
        self._problems: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, REPORT_ATTRIBUTE, None):
            from pytest_recbench._judge.outcome import BenchmarkOutcome

            # A rerun replaces the earlier try. With `--dist each`, every worker has its own.
            runs_everywhere = self._config.getoption("dist", "no") == "each"
            worker = getattr(report, "node", None) if runs_everywhere else None
            self._outcomes[report.nodeid, worker] = BenchmarkOutcome.from_json(text)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        settings = self._settings
        if self._config.option.collectonly or not (settings.require or settings.reports):
            return
        from pytest_recbench._judge.requirements import unmet_requirements
        from pytest_recbench._report.formats import write_reports

        outcomes = list(self._outcomes.values())
        self._problems = unmet_requirements(outcomes, settings.require)
        if JOB_FOLLOWER not in self._config.stash:
            # Or the report of a run that was cut short would look like that of a good one.
            cut_short = ["pytest stopped early, with an error or an interruption: see its output"]
            has_stopped = session.exitstatus not in _ORDERLY_ENDS
            problems = self._problems + cut_short if has_stopped else self._problems
            self._problems += write_reports(settings.reports, outcomes, problems)
        if self._problems and session.exitstatus in _ORDERLY_ENDS:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if not (self._outcomes or self._problems) or JOB_FOLLOWER in self._config.stash:
            return
        from pytest_recbench._report.terminal import summary_lines

        outcomes, width = (
            list(self._outcomes.values()),
            self._config.get_terminal_writer().fullwidth,
        )
        terminalreporter.write_sep("=", "recbench")
        for line, colour in summary_lines(outcomes, self._problems, width, self._settings.explain):
            terminalreporter.write_line(line, **({colour: True} if colour else {}))
        if self._settings.accept and not any(f.accepted_by for o in outcomes for f in o.findings):
            terminalreporter.write_line("--recbench-accept matched no benchmark that needed it.")
