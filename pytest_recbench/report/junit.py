"""A benchmark's figures as properties of its test, which `--junitxml` writes."""

from __future__ import annotations

from typing import Any

from pytest_recbench.report.outcome import BenchmarkOutcome


def junit_properties(outcome: BenchmarkOutcome) -> list[list[Any]]:
    properties: list[list[Any]] = []
    for finding in outcome.findings:
        result = finding.judgement.result
        prefix = "recbench" if result.name is None else f"recbench[{result.name}]"
        properties.append([f"{prefix}.verdict", finding.status])
        properties += [[f"{prefix}.{name}", figure] for name, figure in result.metrics.items()]
    return properties
