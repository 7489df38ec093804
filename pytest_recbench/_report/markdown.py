"""The report for a PR comment or a job summary. Users' text is always inside code."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from pytest_recbench._core.text import count, printable
from pytest_recbench._judge.outcome import BenchmarkOutcome
from pytest_recbench._report.overview import (
    HEADINGS,
    Row,
    closing_lines,
    headline,
    rows_of,
    tally,
    unmeasured_lines,
)

MARKER = "<!-- recbench -->"  # by which a workflow finds its earlier comment

# A comment on GitHub holds 65,536 characters, and job summaries and GitLab's notes hold more.
_MAX_BYTES = 60_000
_BLOCK_BYTES = 6_000
_TABLE_BYTES = 24_000
_LINE_LENGTH = 300
_OPEN_DETAILS = 3
_QUIET = ("pass", "recorded", "not gated")


def render_markdown(outcomes: Sequence[BenchmarkOutcome], problems: Sequence[str]) -> str:
    rows = rows_of(outcomes)
    notable = [row for row in rows if row.status not in _QUIET]
    quiet = rows[len(notable) :]
    opening = [f"{MARKER}\n### recbench: {headline(outcomes, problems)}", tally(outcomes)]
    if troubles := [*problems, *unmeasured_lines(outcomes)]:
        opening.append(_block(troubles))
    if notable:
        opening.append(_table(notable, _TABLE_BYTES))
    closing = [_block(closing_lines(outcomes))] if outcomes else []

    room = _MAX_BYTES - _size(opening + closing)
    told = [(row, lines) for row in rows if (lines := row.detail_lines)]
    sections = _fitting(
        (_details(row, lines, place < _OPEN_DETAILS) for place, (row, lines) in enumerate(told)),
        room * 3 // 4 if quiet else room,
    )
    if len(sections) < len(told):
        sections.append(_left_out(len(told) - len(sections), "explanation"))
    rest = []
    if quiet:
        table = _table(quiet, room - _size(sections))
        rest = [_folded(count(len(quiet), "other benchmark"), table) if notable else table]
    return "\n\n".join([*opening, *sections, *rest, *closing]) + "\n"


def _table(rows: Sequence[Row], room: int) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def row_line(row: Row) -> str:
        status, metric, *figures = row.cells
        status = f"**{status}**" if row.finding.failing else status
        name = _code(row.label) + (f"<br>{_code(row.extras)}" if row.extras else "")
        return line([status, name, _code(metric) if metric else "", *figures])

    shown = _fitting(map(row_line, rows), room)
    header = line([HEADINGS[0], "benchmark", *HEADINGS[1:]])
    table = "\n".join([header, line([*["---"] * 3, *["--:"] * (len(HEADINGS) - 2)]), *shown])
    if len(shown) < len(rows):
        table += f"\n\n{_left_out(len(rows) - len(shown), 'row')}"
    return table


def _details(row: Row, lines: Sequence[str], may_be_open: bool) -> str:
    title = f"{row.status}: <code>{html.escape(_one_line(row.label))}</code>"
    return _folded(title, _block(lines), may_be_open and bool(row.finding.failing))


def _folded(title: str, body: str, is_open: bool = False) -> str:
    return (
        f"<details{' open' if is_open else ''}><summary>{title}</summary>\n\n{body}\n\n</details>"
    )


def _left_out(amount: int, thing: str) -> str:
    return f"{count(amount, f'more {thing}')} did not fit here. The HTML report has all."


def _one_line(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LINE_LENGTH else text[: _LINE_LENGTH - 3] + "..."


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    text = _one_line(text).replace("|", r"\|") or " "
    ticks, pad = _ticks(text, 1), " " if text[0] in "` " or text[-1] in "` " else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _block(lines: Iterable[str]) -> str:
    every = list(map(_one_line, lines))
    shown = _fitting(every, _BLOCK_BYTES)
    if len(shown) < len(every):
        shown.append(f"... and {count(len(every) - len(shown), 'more line')}")
    text = "\n".join(shown)
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def _size(parts: Iterable[str]) -> int:
    return sum(len(part.encode()) + 2 for part in parts)


def _fitting(parts: Iterable[str], room: int) -> list[str]:
    kept = []
    for part in parts:
        room -= _size([part])
        if room < 0:
            break
        kept.append(part)
    return kept
