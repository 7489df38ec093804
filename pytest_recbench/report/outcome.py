"""What became of one benchmark test. Every report is made from these."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_recbench.judge.verdicts import Check, Judgement
from pytest_recbench.results import BenchmarkResult


@dataclass(frozen=True)
class Finding:
    """One measurement of the test."""

    judgement: Judgement
    workload: Mapping[str, Any]
    versions: Mapping[str, str]
    recorded: list[str]  # the kinds of metric that an update stored
    notes: list[str]

    def label(self, test: str) -> str:
        name = self.judgement.result.name
        return test if name is None else f"{test} ({name})"


@dataclass(frozen=True)
class BenchmarkOutcome:
    id: str
    status: str  # measured, skipped, or failed before it had figures
    profile: str | None = None
    backend: str | None = None
    start: str | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    update_command: str | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> BenchmarkOutcome:
        data = json.loads(text)
        findings = [
            Finding(**{**finding, "judgement": _judgement(finding["judgement"])})
            for finding in data["findings"]
        ]
        return cls(**{**data, "findings": findings})


def _judgement(data: dict[str, Any]) -> Judgement:
    result = BenchmarkResult.from_plain(data["result"])
    checks = tuple(Check(**check) for check in data["checks"])
    return Judgement(**{**data, "result": result, "checks": checks})
