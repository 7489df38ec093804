"""The table at the end of a run, and the count of what was compared and what was not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pytest_recbench.hooks.options import VERDICTS
from pytest_recbench.metrics import METRICS, RATIOS
from pytest_recbench.report.failure import INCONCLUSIVE_ADVICE
from pytest_recbench.report.outcome import BenchmarkOutcome, Finding
from pytest_recbench.report.text import count, number, printable, signed_percent

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_COLUMNS = {"qps": "QPS", "latency_p50_ms": "p50 ms", "memory_peak_mb": "peak MB"}
_COLOURS = {"regressed": "red", "changed": "red", "inconclusive": "yellow", "new": "yellow"}
_NOT_GATED = "not gated"
_ORDER = (*VERDICTS, "recorded", _NOT_GATED)
_NAMES_IN_A_NOTE = 3


def write_summary(
    terminal: TerminalReporter, outcomes: Sequence[BenchmarkOutcome], problems: Sequence[str]
) -> None:
    terminal.write_sep("=", "recbench")
    for line, colour in (*_table(outcomes), *((line, None) for line in _footer(outcomes))):
        terminal.write_line(printable(line), **({colour: True} if colour else {}))
    for problem in problems:
        terminal.write_line(printable(f"FAILED: {problem}"), red=True)


def _status(finding: Finding) -> str:
    return "recorded" if finding.recorded else finding.judgement.verdict or _NOT_GATED


def _table(outcomes: Sequence[BenchmarkOutcome]) -> Iterator[tuple[str, str | None]]:
    groups: dict[str, list[tuple[str, Finding]]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.id):
        file, _, test = outcome.id.partition("::")
        for finding in outcome.findings:
            groups.setdefault(f"{file} on {outcome.profile}", []).append((test, finding))
    if not groups:
        return
    header = ["verdict", *_COLUMNS.values(), "benchmark"]
    rows = {
        title: [
            (_cells(test, finding), finding)
            for test, finding in sorted(group, key=lambda row: _ORDER.index(_status(row[1])))
        ]
        for title, group in groups.items()
    }
    every_row = [header, *(cells for group in rows.values() for cells, _ in group)]
    widths = [max(map(len, column)) for column in zip(*every_row, strict=True)]

    def line(cells: list[str]) -> str:
        figures = [cell.rjust(width) for cell, width in zip(cells[1:-1], widths[1:-1], strict=True)]
        return "  ".join([cells[0].ljust(widths[0]), *figures, cells[-1]])

    yield line(header), "bold"
    for title, group in rows.items():
        yield title, "bold"
        for cells, finding in group:
            yield line(cells), _COLOURS.get(cells[0])
            if extras := _extras(finding):
                yield f"{'':{widths[0]}}  {extras}", None


def _cells(test: str, finding: Finding) -> list[str]:
    return [_status(finding), *(_figure(finding, name) for name in _COLUMNS), finding.label(test)]


def _figure(finding: Finding, metric: str) -> str:
    judgement = finding.judgement
    if metric not in judgement.result.metrics:
        return "-"
    changes = [c.change for c in judgement.checks if c.metric == metric and c.change is not None]
    return " ".join([number(judgement.result[metric]), *map(signed_percent, changes)])


def _extras(finding: Finding) -> str:
    """Ratios, the user's metrics, and whatever outside the columns decided the verdict."""
    judgement = finding.judgement
    notable = {c.metric for c in judgement.checks if c.verdict not in ("pass", "new", "changed")}
    is_first_variant = judgement.result.time_ratio == 1 and not notable & set(RATIOS)
    return ", ".join(
        f"{name} {_figure(finding, name)}"
        for name in judgement.result.metrics
        if name not in _COLUMNS
        and (name not in METRICS or name in notable)
        and not (name in RATIOS and is_first_variant)
    )


def _footer(outcomes: Sequence[BenchmarkOutcome]) -> Iterator[str]:
    if not outcomes:
        return
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    statuses = Counter(map(_status, findings))
    unmeasured = Counter(outcome.status for outcome in outcomes if not outcome.findings)
    total = len(findings) + unmeasured.total()
    parts = [f"{statuses[status]} {status}" for status in _ORDER if statuses[status]]
    parts += [f"{amount} {status} with no figures" for status, amount in sorted(unmeasured.items())]
    if findings:
        yield ""
    yield f"{count(total, 'benchmark')}: {', '.join(parts)}."
    compared = {
        kind: sum(finding.judgement.compared(kind) for finding in findings)
        for kind in ("timing", "exact")
    }
    yield (
        f"Timings: {compared['timing']} compared, {total - compared['timing']} not. "
        f"Exact metrics: {compared['exact']} compared, {total - compared['exact']} not."
    )
    yield from dict.fromkeys(note for outcome in outcomes for note in outcome.notes)
    yield from _notes_by_benchmark(outcomes, len(findings))
    verdicts = {c.verdict for each in findings if not each.recorded for c in each.judgement.checks}
    command = next(filter(None, (outcome.update_command for outcome in outcomes)), None)
    if "inconclusive" in verdicts:
        yield f"inconclusive: {INCONCLUSIVE_ADVICE}"
    if "new" in verdicts:
        yield f"new: there is nothing to compare with yet. To record it: {command}"
    if "improved" in verdicts:
        yield f"improved: to hold on to the gain, record it: {command}"


def _notes_by_benchmark(outcomes: Sequence[BenchmarkOutcome], total: int) -> Iterator[str]:
    subjects: dict[str, list[str]] = {}
    for outcome in outcomes:
        for finding in outcome.findings:
            context = [f"Since the recording: {line}." for line in finding.judgement.context]
            for note in (*finding.notes, *(() if finding.recorded else context)):
                subjects.setdefault(note, []).append(finding.label(outcome.id.partition("::")[2]))
    for note, names in subjects.items():
        if len(names) == total:
            yield note
        else:
            more = len(names) - _NAMES_IN_A_NOTE
            listed = ", ".join(names[:_NAMES_IN_A_NOTE]) + (f" and {more} more" if more > 0 else "")
            yield f"{listed}: {note}"
