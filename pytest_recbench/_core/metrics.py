"""The built-in metrics, and how each is gated."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["timing", "exact"]
Better = Literal["higher", "lower"]
Verdict = Literal["regressed", "changed", "inconclusive", "new", "improved", "pass"]

KINDS: tuple[Kind, ...] = ("exact", "timing")
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # worst first
MISSING = "missing"  # no verdict, but the status of a benchmark that only the other side has
MB = 2**20


class Metric(NamedTuple):
    name: str
    kind: Kind
    better: Better
    tolerance: float | None  # None: gated only where the user names it
    floor: float = 0.0  # a change this small is allowed, whatever the tolerance
    min_steps: int = 1  # with fewer steps the figure means nothing, and is absent
    definition: int = 1  # raise it when the way of measuring changes: verdicts become `changed`
    across_ranks: Literal["sum", "max"] = "sum"  # how an exact metric's ranks are combined
    rank_figure: str | None = None  # the ranks' figure behind it, if that has another name
    is_memory: bool = False  # a peak: noise can only add to it, and on a GPU it is the allocator's
    short_name: str | None = None  # for tables

    def belongs_to_profile(self, device: str) -> bool:
        """Whether the figure holds for one hardware profile only."""
        return self.kind == "timing" or (self.is_memory and device != "cpu")


def _peak(name: str, tolerance: float, short_name: str, **more: Any) -> Metric:
    return Metric(
        name, "exact", "lower", tolerance, floor=1.0, is_memory=True, short_name=short_name, **more
    )


METRICS = {
    metric.name: metric
    for metric in (
        Metric("qps", "timing", "higher", 0.10, short_name="QPS"),
        Metric("latency_p50_ms", "timing", "lower", 0.10, short_name="p50"),
        Metric("latency_p90_ms", "timing", "lower", None, min_steps=20, short_name="p90"),
        Metric("latency_p99_ms", "timing", "lower", None, min_steps=100, short_name="p99"),
        _peak("memory_peak_mb", 0.02, "peak MB", across_ranks="max"),
        _peak("memory_total_mb", 0.02, "total MB", rank_figure="memory_peak_mb"),
        Metric("collective_calls", "exact", "lower", 0.0, short_name="collectives"),
        Metric("collective_mb", "exact", "lower", 0.02, short_name="sent MB"),
        Metric("operator_calls", "exact", "lower", None, short_name="operators"),
    )
}

# A variant of `recbench.compare` over the first one. These have limits but no baseline.
RATIOS = {
    metric.name: metric
    for metric in (
        Metric("time_ratio", "timing", "lower", None, rank_figure="latency_p50_ms"),
        Metric("qps_ratio", "timing", "higher", None, rank_figure="qps"),
    )
}


class Limit(NamedTuple):
    """A fixed bound on a metric, with or without a baseline."""

    metric: str
    side: Literal["min", "max"]
    value: float
    source: str  # where the user wrote it, for the failure message
