"""Verdicts: pure functions of the launches so far, the baseline and the user's rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pytest_recbench import values
from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.options import VERDICTS
from pytest_recbench.judge.baseline_format import Entry, Stored
from pytest_recbench.judge.evidence import Finding, weigh
from pytest_recbench.judge.recording import plan_summary, rounded
from pytest_recbench.judge.store import Baseline
from pytest_recbench.metrics import METRICS, RATIOS, Kind, Limit, Metric
from pytest_recbench.results import BenchmarkResult, Measurement
from pytest_recbench.stack.launches import by_metric, stack_launches, typical

_SIGN = {"max": 1, "min": -1}
_VERDICT_OF: dict[Finding, str] = {
    "within": "pass",
    "beyond": "regressed",
    "unsure": "inconclusive",
}


@dataclass(frozen=True)
class Rules:
    command_line_tolerance: Mapping[str, float]
    marker_tolerance: Mapping[str, float]
    ini_tolerance: Mapping[str, float]
    gate_timings: bool
    max_launches: int


@dataclass(frozen=True)
class Check:
    """One metric against its baseline, or against one fixed limit."""

    metric: str
    kind: Kind
    against: Literal["baseline", "limit"]
    verdict: str
    measured: float | None  # None: the baseline has it, and this run does not
    figures: tuple[float, ...]  # one from each launch
    settled: bool = True  # False: another launch could change the verdict
    side: Literal["min", "max"] | None = None
    bound: float | None = None
    source: str | None = None  # of the tolerance or the limit
    tolerance: float | None = None
    baseline: float | None = None
    baseline_spread: float | None = None

    @property
    def change(self) -> float | None:
        if self.measured is None or not self.baseline:
            return None
        return (self.measured - self.baseline) / abs(self.baseline)

    @property
    def is_comparison(self) -> bool:
        """A fixed limit is none: it holds when the baseline is missing, and would hide that."""
        if self.against == "limit":
            return self.metric in RATIOS
        return self.verdict not in ("new", "changed")


@dataclass(frozen=True)
class Judgement:
    """One measurement of a test, over all its launches."""

    result: BenchmarkResult
    launches: int
    checks: tuple[Check, ...]
    changes: tuple[str, ...] = ()  # in the workload or a definition: they void the baseline
    context: tuple[str, ...] = ()  # other differences from the recording, which excuse nothing
    is_reference: bool = False  # other variants' ratios were judged against this one

    @property
    def verdict(self) -> str | None:
        """None where nothing was gated."""
        verdicts = [check.verdict for check in self.checks] + ["pass"] * self.is_reference
        return min(verdicts, key=VERDICTS.index, default=None)

    @property
    def breaks_a_limit(self) -> bool:
        return any(c.against == "limit" and c.verdict == "regressed" for c in self.checks)

    def compared(self, kind: str) -> bool:
        return (self.is_reference and kind == "timing") or any(
            check.kind == kind and check.is_comparison for check in self.checks
        )


def judge(launches: Sequence[Measurement], baseline: Baseline, rules: Rules) -> Judgement:
    """Raises RecbenchError for a limit on a figure that the benchmark does not give."""
    first = launches[0]
    result = stack_launches([launch.result for launch in launches])
    gate_timings = rules.gate_timings and not any(launch.slowed_by for launch in launches)
    all_figures = by_metric([launch.result.metrics for launch in launches])
    checks: list[Check] = []
    changes: list[str] = []
    for metric in (baseline.own_metrics() | first.definitions).values():
        entry = baseline.home_of(metric) or Entry()
        stored = entry.metrics.get(metric.name, Stored())
        limits = [limit for limit in first.limits if limit.metric == metric.name]
        limits += _typed_limits(metric, stored)
        figures = tuple(all_figures.get(metric.name, ()))
        if limits and not figures:
            raise RecbenchError(_unmeasurable(limits[0], metric, result))
        if metric.kind == "timing" and not gate_timings:
            continue
        if not figures:
            # Otherwise a gate would vanish with its metric.
            if (
                stored.value is not None
                and _tolerance(metric, stored, rules)
                and not first.slowed_by
            ):
                checks.append(_missing(metric.name, metric.kind))
                changes.append(f"{metric.name} was recorded, and is no longer measured")
            continue
        checks += [_against_limit(metric, figures, limit, rules) for limit in limits]
        tolerance = _tolerance(metric, stored, rules)
        needs_no_baseline = first.is_variant and (metric.kind == "timing" or stored.value is None)
        if tolerance is None or (needs_no_baseline and metric not in first.custom):
            continue
        voided = [] if stored.value is None else _changes(metric, stored, entry, first)
        changes += voided
        checks.append(_against_baseline(metric, figures, stored, bool(voided), tolerance, rules))
    context = [line for entry in baseline.entries for line in _context(entry, first)]
    return Judgement(
        result,
        len(launches),
        tuple(checks),
        tuple(dict.fromkeys(changes)),
        tuple(dict.fromkeys(context)),
        is_reference=first.anchors_limits and gate_timings,
    )


def without_measurements(judgement: Judgement, keys: Sequence[str]) -> Judgement:
    """The test no longer takes these recorded measurements."""
    return replace(
        judgement,
        checks=(*judgement.checks, *(_missing(key, "exact") for key in keys)),
        changes=(
            *judgement.changes,
            *(f"{k} was recorded, and is no longer measured" for k in keys),
        ),
    )


def _missing(name: str, kind: Kind) -> Check:
    return Check(name, kind, "baseline", "changed", None, ())


def steps_needed(baselines: Iterable[Baseline], rules: Rules) -> int:
    """The timed steps that give every percentile which a tolerance or the baseline file gates."""
    named = {*rules.command_line_tolerance, *rules.marker_tolerance, *rules.ini_tolerance}
    for baseline in baselines:
        for entry in baseline.entries:
            for name, stored in entry.metrics.items():
                if (stored.tolerance, stored.min, stored.max) != (None, None, None):
                    named.add(name)
    return max((METRICS[name].min_steps for name in named if name in METRICS), default=1)


def _typed_limits(metric: Metric, stored: Stored) -> Iterator[Limit]:
    if stored.min is not None:
        yield Limit(metric.name, "min", stored.min, "min in the baseline file")
    if stored.max is not None:
        yield Limit(metric.name, "max", stored.max, "max in the baseline file")


def _unmeasurable(limit: Limit, metric: Metric, result: BenchmarkResult) -> str:
    if result.steps < metric.min_steps:
        reason = f"it takes {metric.min_steps} timed steps, and there were {result.steps}"
    elif metric.kind == "timing" and result.latency_p50_ms == 0:
        reason = "the step took no time"
    elif metric.name in ("qps", "qps_ratio"):
        reason = "no argument of the step shows a batch size. Give samples=N"
    else:
        reason = "this benchmark does not measure it"
    return f"{limit.source} cannot be checked, because there is no {metric.name}: {reason}."


def _tolerance(metric: Metric, stored: Stored, rules: Rules) -> tuple[float, str] | None:
    typed = {}
    if stored.tolerance is not None:
        typed[metric.name] = values.fraction("tolerance", stored.tolerance)
    own = {}
    if metric.name not in METRICS and metric.tolerance is not None:
        own[metric.name] = metric.tolerance
    sources = {
        "from --recbench-tolerance": rules.command_line_tolerance,
        "from the baseline file": typed,
        "from recbench.record": own,
        "from the marker": rules.marker_tolerance,
        "from recbench_tolerance in the ini file": rules.ini_tolerance,
    }
    default = metric.tolerance if metric.name in METRICS else METRICS["qps"].tolerance
    if default is None and not any(metric.name in given for given in sources.values()):
        return None
    keys = (metric.name, values.ALL_TIMINGS) if metric.kind == "timing" else (metric.name,)
    for source, given in sources.items():
        for key in keys:
            if key in given:
                return given[key], source
    return None if default is None else (default, "the default")


def _against_limit(metric: Metric, figures: tuple[float, ...], limit: Limit, rules: Rules) -> Check:
    finding = weigh(metric, figures, limit.side, limit.value, 0.0, rules.max_launches)
    best = min(figures) if limit.side == "max" else max(figures)
    if len(figures) >= rules.max_launches and (best - limit.value) * _SIGN[limit.side] > 0:
        finding = "beyond"  # however noisy they were, not one launch kept the limit
    return Check(
        metric.name,
        metric.kind,
        "limit",
        _VERDICT_OF[finding],
        typical(metric.name, figures),
        figures,
        settled=finding != "unsure",
        side=limit.side,
        bound=limit.value,
        source=limit.source,
    )


def _against_baseline(
    metric: Metric,
    figures: tuple[float, ...],
    stored: Stored,
    voided: bool,
    tolerance: tuple[float, str],
    rules: Rules,
) -> Check:
    measured = typical(metric.name, figures)
    if stored.value is None or voided:
        verdict = "changed" if voided else "new"
        return Check(metric.name, metric.kind, "baseline", verdict, measured, figures)
    allowance = max(abs(stored.value) * tolerance[0], metric.floor)
    bounds = {"min": stored.value - allowance, "max": stored.value + allowance}
    # Rounded like the baseline, or an unchanged count could exceed a tolerance of zero.
    comparable = [rounded(metric, figure) for figure in figures]
    noise = stored.spread or 0.0

    def find(side: Literal["min", "max"]) -> Finding:
        return weigh(metric, comparable, side, bounds[side], noise, rules.max_launches)

    bad_side: Literal["min", "max"] = "max" if metric.better == "lower" else "min"
    worse, better = find(bad_side), find("min" if bad_side == "max" else "max")
    # A possible improvement earns more launches only where they are likely to confirm it.
    promising = better == "unsure" and abs(measured - stored.value) > allowance + 3 * noise * abs(
        stored.value
    )
    return Check(
        metric.name,
        metric.kind,
        "baseline",
        "improved" if better == "beyond" else _VERDICT_OF[worse],
        measured,
        figures,
        settled=worse != "unsure" and not promising,
        side=bad_side,
        bound=bounds[bad_side],
        source=tolerance[1],
        tolerance=tolerance[0],
        baseline=stored.value,
        baseline_spread=stored.spread,
    )


def _changes(metric: Metric, stored: Stored, entry: Entry, now: Measurement) -> list[str]:
    changes = _differences(entry.workload, now.workload) if entry.workload else []
    if stored.definition not in (None, metric.definition):
        changes.append(
            f"the definition of {metric.name} was version {stored.definition}, "
            f"and is now version {metric.definition}"
        )
    return changes


def _context(entry: Entry, now: Measurement) -> list[str]:
    lines = _differences(entry.versions, now.versions) if entry.versions else []
    if entry.plan:
        before, after = _by_table(entry.plan), _by_table(plan_summary(now.result.plan))
        lines += [f"the plan for {line}" for line in _differences(before, after)]
    return lines


def _by_table(summary: Mapping[str, Any]) -> dict[str, str]:
    return {
        str(table): placement
        for placement, tables in summary.items()
        for table in (tables if isinstance(tables, list) else [tables])
    }


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def shown(members: Mapping[str, Any], key: str) -> str:
        value = members.get(key, "absent")
        return "; ".join(map(str, value)) if isinstance(value, list) else str(value)

    return [
        f"{key} was {shown(before, key)}, and is now {shown(after, key)}"
        for key in sorted({*before, *after})
        if before.get(key) != after.get(key)
    ]
