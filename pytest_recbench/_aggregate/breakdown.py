"""From each rank's profile to one breakdown that is small enough to store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_recbench.results import Breakdown, Part

_KEPT = {"function": 25, "operator": 80, "collective": 20}


class Share(NamedTuple):
    """One rank's figures for one part of a step."""

    kind: Any
    name: str
    ms: float
    calls: float
    mb: float
    site: str


class RankBreakdown(NamedTuple):
    work_ms: float
    wait_ms: float
    held_mb: float
    shares: list[Share]


def stack_breakdowns(profiles: Sequence[RankBreakdown]) -> Breakdown:
    by_part: dict[tuple[str, str], dict[int, Share]] = {}
    for rank, profile in enumerate(profiles):
        for share in profile.shares:
            by_part.setdefault((share.kind, share.name), {})[rank] = share
    parts = [_part(shares, len(profiles)) for shares in by_part.values()]
    parts.sort(key=lambda part: (-part.worst_ms, part.name))
    kept: list[Part] = []
    least_ms = 0.0
    for kind, limit in _KEPT.items():
        own = [part for part in parts if part.kind == kind and part.calls]
        kept += own[:limit]
        least_ms = max([least_ms, *(part.worst_ms for part in own[limit:])])
    return Breakdown(
        tuple(_short(profile.work_ms) for profile in profiles),
        tuple(_short(profile.wait_ms) for profile in profiles),
        tuple(round(profile.held_mb, 2) for profile in profiles),
        tuple(kept),
        least_ms,
    )


def _part(shares: dict[int, Share], world_size: int) -> Part:
    rank, worst = max(shares.items(), key=lambda each: each[1].ms)
    return Part(
        worst.kind,
        worst.name,
        _short(sum(share.ms for share in shares.values()) / world_size),
        _short(worst.ms),
        rank,
        round(sum(share.calls for share in shares.values()), 2),
        round(sum(share.mb for share in shares.values()), 3),
        worst.site,
    )


def _short(figure: float) -> float:
    return round(float(f"{figure:.3g}"), 4)
