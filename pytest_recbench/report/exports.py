"""The results in other tools' formats, for their charts and histories."""

from __future__ import annotations

import datetime
import hashlib
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_recbench.metrics import Better, Metric
from pytest_recbench.report.outcome import BenchmarkOutcome
from pytest_recbench.report.overview import Row, rows_of
from pytest_recbench.report.text import count, number, printable
from pytest_recbench.stack.launches import by_metric
from pytest_recbench.stack.ranks import percentile

# Bencher's own measures, and the factor from our unit to theirs.
_BENCHER_MEASURES = {"latency_p50_ms": ("latency", 1e6), "qps": ("throughput", 1)}
_BENCHER_NAME_BYTES, _BENCHER_MEASURE_BYTES = 1024, 64
_UNITS = {"_ms": "ms", "_mb": "MB", "_calls": "calls", "_ratio": "ratio", "qps": "samples/s"}


def for_pytest_benchmark(outcomes: Sequence[BenchmarkOutcome]) -> str:
    """A round is one of the sampled steps, at its slowest rank."""
    benchmarks = [
        {
            "group": None,
            "name": printable(row.finding.label(row.outcome.id.rpartition("::")[2])),
            "fullname": printable(row.label),
            "params": None,
            "param": None,
            "extra_info": {"verdict": row.status, **row.finding.judgement.result.metrics},
            "options": {},
            "stats": _statistics([ms / 1000 for ms in row.finding.series.slowest_steps_ms]),
        }
        for row in _rows(outcomes)
        if any(row.finding.series.slowest_steps_ms)
    ]
    profiles = sorted({outcome.profile.name for outcome in outcomes if outcome.profile})
    return _text(
        {
            "machine_info": {"profile": " and ".join(profiles)},
            "commit_info": {},
            "benchmarks": benchmarks,
            "datetime": datetime.datetime.now(datetime.timezone.utc).isoformat(),
        }
    )


def _statistics(seconds: list[float]) -> dict[str, Any]:
    ordered, mean = sorted(seconds), statistics.fmean(seconds)
    deviation = statistics.stdev(seconds) if len(seconds) > 1 else 0.0
    q1, q3 = percentile(ordered, 0.25), percentile(ordered, 0.75)
    usual = [each for each in ordered if q1 - 1.5 * (q3 - q1) <= each <= q3 + 1.5 * (q3 - q1)]
    far_from_mean = sum(abs(each - mean) > deviation for each in ordered) if deviation else 0
    return {
        "min": ordered[0],
        "max": ordered[-1],
        "mean": mean,
        "stddev": deviation,
        "rounds": len(seconds),
        "median": percentile(ordered, 0.5),
        "iqr": q3 - q1,
        "q1": q1,
        "q3": q3,
        "iqr_outliers": len(ordered) - len(usual),
        "stddev_outliers": far_from_mean,
        "outliers": f"{far_from_mean};{len(ordered) - len(usual)}",
        "ld15iqr": usual[0],
        "hd15iqr": usual[-1],
        "ops": 1 / mean,
        "total": sum(seconds),
        "data": seconds,
        "iterations": 1,
    }


def for_bencher(outcomes: Sequence[BenchmarkOutcome]) -> str:
    document: dict[str, dict[str, Any]] = {}
    for row in _rows(outcomes):
        measures = document[_at_most(row.label, _BENCHER_NAME_BYTES)] = {}
        for metric, figure, launches in _figures(row):
            # A metric of the user's must not take the place of one of Bencher's own.
            own = metric.name + "_" * (metric.name.lower() in ("latency", "throughput"))
            name, factor = _BENCHER_MEASURES.get(metric.name, (own, 1))
            ends = {"lower_value": min(launches), "upper_value": max(launches)}
            values = {"value": figure, **(ends if len(launches) > 1 else {})}
            measures[_at_most(name, _BENCHER_MEASURE_BYTES)] = {
                key: value * factor for key, value in values.items()
            }
    return _text(document)


def for_github_action(outcomes: Sequence[BenchmarkOutcome], better: Better) -> str:
    """One of its files holds metrics of one direction."""
    entries = []
    for row in _rows(outcomes):
        for metric, figure, launches in _figures(row):
            if metric.better == better:
                entry = {
                    "name": printable(f"{row.label}: {metric.name}"),
                    "unit": next((u for end, u in _UNITS.items() if metric.name.endswith(end)), ""),
                    "value": figure,
                    "extra": f"{row.status}, {count(len(launches), 'launch', 'launches')}",
                }
                if len(launches) > 1:
                    entry["range"] = f"± {number(statistics.stdev(launches))}"
                entries.append(entry)
    return _text(entries)


def _rows(outcomes: Sequence[BenchmarkOutcome]) -> list[Row]:
    return sorted(rows_of(outcomes), key=lambda row: row.label)


def _figures(row: Row) -> Iterator[tuple[Metric, float, list[float]]]:
    series = row.finding.series
    launches = by_metric(series.by_launch)
    for name, metric in series.measurement.definitions.items():
        if name in series.measurement.result.metrics and name in launches:
            yield metric, series.measurement.result[name], launches[name]


def _at_most(text: str, size: int) -> str:
    encoded = printable(text).encode()
    if len(encoded) <= size:
        return encoded.decode()
    digest = hashlib.sha256(encoded).hexdigest()[:8]
    return f"{encoded[: size - 9].decode(errors='ignore')}-{digest}"


def _text(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
