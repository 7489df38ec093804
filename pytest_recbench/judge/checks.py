"""One metric against one thing: a fixed limit, a stored figure, or the base's launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pytest_recbench.judge.baseline_format import Stored
from pytest_recbench.judge.evidence import Evidence, Finding, Side
from pytest_recbench.judge.paired import paired_test
from pytest_recbench.judge.recording import rounded
from pytest_recbench.metrics import RATIOS, Kind, Limit, Verdict
from pytest_recbench.stack.launches import typical

_VERDICT_OF: dict[Finding, Verdict] = {
    "within": "pass",
    "beyond": "regressed",
    "unsure": "inconclusive",
}
_HIDDEN_SLOWDOWN = 0.4  # beyond the tolerance: a pass must at least rule this out


class Tolerance(NamedTuple):
    share: float
    source: str


@dataclass(frozen=True)
class Check:
    metric: str
    kind: Kind
    against: Literal["baseline", "limit"]
    verdict: Verdict
    measured: float | None = None  # None: the baseline has it, and this run does not
    by_launch: tuple[float, ...] = ()
    settled: bool = True  # False: another launch could change the verdict
    side: Side | None = None
    bound: float | None = None
    source: str | None = None  # of the tolerance or the limit
    tolerance: float | None = None
    baseline: float | None = None
    baseline_spread: float | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None  # of the change, at 90%
    paired_changes: tuple[float, ...] = ()  # from the base, in each launch
    fails: bool = False  # the test, under the user's options

    @property
    def is_comparison(self) -> bool:
        """A fixed limit is none: it holds when the baseline is missing, and would hide that."""
        if self.against == "limit":
            return self.metric in RATIOS
        return self.verdict not in ("new", "changed")


def uncompared(evidence: Evidence, verdict: Verdict) -> Check:
    metric, figures = evidence.metric, tuple(evidence.figures)
    return Check(
        metric.name, metric.kind, "baseline", verdict, typical(metric.name, figures), figures
    )


def against_limit(evidence: Evidence, limit: Limit) -> Check:
    finding = evidence.weigh(limit.side, limit.value)
    excused = evidence.excused(limit.side)
    is_ever_kept = (
        min(excused) <= limit.value if limit.side == "max" else max(excused) >= limit.value
    )
    if len(excused) >= evidence.max_launches and not is_ever_kept:
        finding = "beyond"  # however noisy the launches were
    return replace(
        uncompared(evidence, _VERDICT_OF[finding]),
        against="limit",
        settled=finding != "unsure" or evidence.is_drowned_by_load(limit.side, limit.value),
        side=limit.side,
        bound=limit.value,
        source=limit.source,
    )


def against_stored(evidence: Evidence, stored: Stored, tolerance: Tolerance) -> Check:
    assert stored.value is not None
    metric, value = evidence.metric, stored.value
    check = _with_baseline(evidence, value, tolerance)
    assert check.measured is not None and check.side and check.bound is not None
    evidence = replace(
        evidence,
        # Rounded like the baseline, or an unchanged count could exceed a tolerance of zero.
        figures=[rounded(metric, figure) for figure in evidence.figures],
        recorded_spread=stored.spread,
        recorded_launches=stored.launches or 1,
    )
    interval = evidence.interval(value)
    worse = evidence.weigh(check.side, check.bound, tolerance.share)
    if worse == "within" and interval and _may_hide_a_slowdown(evidence, interval, tolerance.share):
        worse = "unsure"
    good_side: Side = "min" if check.side == "max" else "max"
    better = evidence.weigh(good_side, 2 * value - check.bound, tolerance.share)
    # A possible improvement earns more launches only where they are likely to confirm it.
    gain = abs(typical(metric.name, evidence.excused(good_side)) - value)
    needed = abs(check.bound - value) + 2 * (stored.spread or 0) * abs(value)
    return replace(
        check,
        verdict="improved" if better == "beyond" else _VERDICT_OF[worse],
        settled=better == "beyond"
        or evidence.is_drowned_by_load(check.side, check.bound)
        or (worse != "unsure" and not (better == "unsure" and gain > needed)),
        baseline_spread=stored.spread,
        change=(check.measured - value) / abs(value) if value else None,
        interval=interval,
    )


def against_base(
    evidence: Evidence, base: Sequence[float], log_ratios: Sequence[float], tolerance: Tolerance
) -> Check:
    metric = evidence.metric
    test = paired_test(metric, log_ratios, tolerance.share)
    return replace(
        _with_baseline(evidence, typical(metric.name, base), tolerance),
        verdict=test.verdict,
        settled=test.settled,
        change=test.change,
        interval=test.interval,
        paired_changes=tuple(map(math.expm1, log_ratios)),
    )


def _with_baseline(evidence: Evidence, value: float, tolerance: Tolerance) -> Check:
    allowance = max(abs(value) * tolerance.share, evidence.metric.floor)
    is_upper = evidence.metric.better == "lower"
    return replace(
        uncompared(evidence, "pass"),
        side="max" if is_upper else "min",
        bound=value + allowance if is_upper else value - allowance,
        source=tolerance.source,
        tolerance=tolerance.share,
        baseline=value,
    )


def _may_hide_a_slowdown(
    evidence: Evidence, interval: tuple[float, float], tolerance: float
) -> bool:
    is_time = evidence.metric.better == "lower"
    worst = 1 + interval[1] if is_time else 1 / max(1 + interval[0], 1e-9)
    return worst * evidence.flattery > 1 + tolerance + _HIDDEN_SLOWDOWN
