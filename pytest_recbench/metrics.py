"""The built-in metrics, and how each is gated."""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

Kind = Literal["timing", "exact"]
Better = Literal["higher", "lower"]
Verdict = Literal["regressed", "changed", "inconclusive", "new", "improved", "pass"]

KINDS: tuple[Kind, ...] = ("exact", "timing")
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # worst first
MB = 2**20


class Metric(NamedTuple):
    name: str
    kind: Kind
    better: Better
    tolerance: float | None  # None: gated only where the user names it
    floor: float = 0.0  # a change this small is allowed, whatever the tolerance
    min_steps: int = 1  # with fewer steps the figure means nothing, and is absent
    definition: int = 1  # raise it when the way of measuring changes: verdicts become `changed`

    @property
    def is_memory(self) -> bool:
        return self.name in ("memory_peak_mb", "memory_total_mb")

    def belongs_to_profile(self, device: str) -> bool:
        """Whether the figure holds for one hardware profile only."""
        return self.kind == "timing" or (self.is_memory and device == "cuda")


METRICS = {
    metric.name: metric
    for metric in (
        Metric("qps", "timing", "higher", 0.10),
        Metric("latency_p50_ms", "timing", "lower", 0.10),
        Metric("latency_p90_ms", "timing", "lower", None, min_steps=20),
        Metric("latency_p99_ms", "timing", "lower", None, min_steps=100),
        Metric("memory_peak_mb", "exact", "lower", 0.02, floor=1.0),
        Metric("memory_total_mb", "exact", "lower", 0.02, floor=1.0),
        Metric("collective_calls", "exact", "lower", 0.0),
        Metric("collective_mb", "exact", "lower", 0.02),
        Metric("operator_calls", "exact", "lower", None),
    )
}

# A variant of `recbench.compare` over the first one. These have limits but no baseline.
RATIOS = {
    metric.name: metric
    for metric in (
        Metric("time_ratio", "timing", "lower", None),
        Metric("qps_ratio", "timing", "higher", None),
    )
}


class Limit(NamedTuple):
    """A fixed bound on a metric, with or without a baseline."""

    metric: str
    side: Literal["min", "max"]
    value: float
    source: str  # where the user wrote it, for the failure message
