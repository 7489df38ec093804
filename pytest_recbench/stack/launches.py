"""From several launches' results to one figure for each metric."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_recbench.metrics import METRICS
from pytest_recbench.results import BenchmarkResult, RankResult

_FREAK = 1.5  # times the typical figure


def typical(metric: str, figures: Sequence[float]) -> float:
    # The only noise in memory is a late free, which can only add to it.
    if metric in METRICS and METRICS[metric].is_memory:
        return min(figures)
    return statistics.median(figures)


def spread(figures: Sequence[float]) -> float | None:
    """The standard deviation as a share of the mean; None where that has no meaning."""
    if len(figures) < 2:
        return None
    deviation, mean = statistics.stdev(figures), abs(statistics.fmean(figures))
    if deviation == 0:
        return 0.0
    return deviation / mean if mean else None


def recorded_spread(metric: str, figures: Sequence[float]) -> float | None:
    """The spread to store. One freak launch must not blunt the gate until the next recording."""
    middle = typical(metric, figures)
    if metric in METRICS and METRICS[metric].is_memory and figures.count(middle) > 1:
        return 0.0
    usual = [each for each in figures if abs(middle) / _FREAK <= abs(each) <= abs(middle) * _FREAK]
    return spread(usual if len(usual) == len(figures) - 1 >= 3 else figures)


def by_metric(launches: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {}
    for metrics in launches:
        for name, figure in metrics.items():
            figures.setdefault(name, []).append(figure)
    return figures


def stack_launches(results: Sequence[BenchmarkResult]) -> BenchmarkResult:
    def typical_metrics(launches: Sequence[Mapping[str, float]]) -> dict[str, float]:
        return {name: typical(name, figures) for name, figures in by_metric(launches).items()}

    ranks = tuple(
        RankResult(launches[0].rank, typical_metrics([launch.metrics for launch in launches]))
        for launches in zip(*(result.ranks for result in results), strict=True)
    )
    return replace(
        results[0], metrics=typical_metrics([result.metrics for result in results]), ranks=ranks
    )
