"""Workflow commands for GitHub Actions. A step that prints them marks the guilty lines."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_recbench._judge.outcome import BenchmarkOutcome
from pytest_recbench._report.exports._annotations import annotations_of

_IN_MESSAGES = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_IN_PROPERTIES = {**_IN_MESSAGES, ord(":"): "%3A", ord(","): "%2C"}


def render(outcomes: Sequence[BenchmarkOutcome], problems: Sequence[str]) -> str:
    return "".join(
        f"::{'error' if each.is_first else 'warning'} "
        f"file={each.path.translate(_IN_PROPERTIES)},line={each.line},"
        f"title={each.title.translate(_IN_PROPERTIES)}::{each.message.translate(_IN_MESSAGES)}\n"
        for each in annotations_of(outcomes)
    )
