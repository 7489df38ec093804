"""The file that `--recbench-json` writes. docs/reference.md describes it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_recbench.files import write_atomically, write_lock
from pytest_recbench.judge.verdicts import Check
from pytest_recbench.report.outcome import BenchmarkOutcome, Finding

FORMAT = 1


def write_results(path: Path, outcomes: Sequence[BenchmarkOutcome]) -> None:
    ordered = sorted(outcomes, key=lambda outcome: outcome.id)
    document = {
        "format": FORMAT,
        "benchmarks": [_benchmark(each, finding) for each in ordered for finding in each.findings],
        "not_measured": [
            {"id": each.id, "status": each.status} for each in ordered if not each.findings
        ],
    }
    text = json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    if path.exists() and not path.is_file():
        path.write_text(text, "utf-8", "backslashreplace")  # a pipe or a device is not replaced
        return
    with write_lock(path):
        write_atomically(path, text)


def _benchmark(outcome: BenchmarkOutcome, finding: Finding) -> dict[str, Any]:
    judgement = finding.judgement
    result = judgement.result
    return {
        "id": outcome.id,
        "name": result.name,
        "verdict": judgement.verdict,
        "recorded": bool(finding.recorded),
        "device": result.device,
        "backend": outcome.backend,
        "profile": outcome.profile,
        "start": outcome.start,
        "world_size": result.world_size,
        "launches": judgement.launches,
        "steps": result.steps,
        "metrics": result.metrics,
        "ranks": [{"rank": rank.rank, **rank.metrics} for rank in result.ranks],
        "checks": [_check(check) for check in judgement.checks],
        "changes": judgement.changes,
        "workload": finding.workload,
        "plan": result.plan,
        "versions": finding.versions,
        "notes": [*outcome.notes, *finding.notes, *judgement.context],
    }


def _check(check: Check) -> dict[str, Any]:
    fields = {
        "metric": check.metric,
        "kind": check.kind,
        "against": check.against,
        "verdict": check.verdict,
        "by_launch": check.figures,
        "baseline": check.baseline,
        "tolerance": check.tolerance,
        str(check.side): check.bound,
    }
    return {key: value for key, value in fields.items() if value is not None}
