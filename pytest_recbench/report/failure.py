"""The message of a benchmark that fails its gate."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_recbench.judge.verdicts import Check
from pytest_recbench.metrics import RATIOS
from pytest_recbench.report.outcome import BenchmarkOutcome, Finding
from pytest_recbench.report.text import count, number, printable, signed_percent

_RANK_FIGURE = {
    "memory_total_mb": "memory_peak_mb",
    "time_ratio": "latency_p50_ms",
    "qps_ratio": "qps",
}

INCONCLUSIVE_ADVICE = (
    "The launches disagree too much to tell. Run on a quieter machine, raise "
    "--recbench-max-launches, or gate exact metrics alone with --recbench-gate=exact."
)


def failure_message(
    outcome: BenchmarkOutcome, failing: Sequence[tuple[Finding, Sequence[Check]]], accept: str
) -> str:
    all_checks = [check for _, checks in failing for check in checks]
    lines = ["; ".join(dict.fromkeys(map(_headline, all_checks)))]
    for finding, checks in failing:
        judgement = finding.judgement
        lines += [
            "",
            finding.label(outcome.id),
            f"{count(judgement.launches, 'launch', 'launches')} of "
            f"{count(judgement.result.world_size, 'rank')} on {outcome.profile}",
        ]
        if judgement.changes:
            lines += ["", "Changed since the baseline was recorded, so it cannot be compared:"]
            lines += [f"  {change}" for change in judgement.changes]
        for check in checks:
            if check.bound is not None:
                lines += ["", *_explain(check, finding)]
        if judgement.context:
            lines += ["", "Also different from the recording:"]
            lines += [f"  {line}" for line in judgement.context]
        if finding.notes:
            lines += ["", *finding.notes]
    if any(check.verdict == "inconclusive" for check in all_checks):
        lines += ["", INCONCLUSIVE_ADVICE]
    if any(check.against == "limit" for check in all_checks):
        lines += ["", "No update moves a fixed limit. If the change is intended, edit the limit."]
    if any(check.against == "baseline" for check in all_checks):
        lines += ["", "If this is intended, record it and commit the baselines:", f"  {accept}"]
    return "\n".join(map(printable, lines))


def _headline(check: Check) -> str:
    if check.verdict == "changed":
        return "the benchmark changed since its baseline was recorded"
    if check.verdict == "new":
        return "new: there is no baseline to compare with"
    if check.against == "limit":
        broken = "breaks its limit" if check.verdict == "regressed" else "inconclusive at its limit"
        return f"{check.metric} {broken}"
    change = "" if check.change is None else f" ({signed_percent(check.change)})"
    return f"{check.metric} {check.verdict}{change}"


def _explain(check: Check, finding: Finding) -> list[str]:
    assert check.bound is not None and check.measured is not None
    rows = {}
    if check.baseline is not None:
        spread = f" (spread {check.baseline_spread:.1%})" if check.baseline_spread else ""
        rows["baseline"] = number(check.baseline) + spread
    rows["measured"] = number(check.measured)
    if len(check.figures) > 1:
        rows["measured"] += f" (launches: {'; '.join(map(number, check.figures))})"
    why = check.source
    if check.baseline is not None and check.tolerance is not None:
        why = f"tolerance {check.tolerance * 100:g}%, {why}"
        if abs(check.bound - check.baseline) > abs(check.baseline) * check.tolerance * 1.000001:
            why += f"; never under {number(abs(check.bound - check.baseline))} MB"
    rows["allowed"] = (
        f"at {'most' if check.side == 'max' else 'least'} {number(check.bound)} ({why})"
    )
    figure = _RANK_FIGURE.get(check.metric, check.metric)
    unit = f" ({figure})" if check.metric in RATIOS else ""
    for rank in finding.judgement.result.ranks:
        if figure in rank.metrics:
            rows[f"rank {rank.rank}"] = number(rank[figure]) + unit
    return [_headline(check), *(f"  {label:<9} {text}" for label, text in rows.items())]
