"""When launches are enough to say that a figure is beyond a fixed or a stored bound.

Steps of one launch share its luck, so the launch is the unit of evidence. docs/modes.md explains
the rule.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_recbench._aggregate.launches import recorded_spread, typical
from pytest_recbench._core.metrics import METRICS, Metric
from pytest_recbench._judge.machine_state import MachineEffect
from pytest_recbench._judge.student import t_quantile

Position = Literal["within", "beyond", "unsure"]
Side = Literal["min", "max"]

_NOISY_LAUNCHES = 5
_GROSS_LAUNCHES = 3
_GROSS_FACTOR = 2.0
_UNMISTAKABLE_FACTOR = 3.0
_MEMORY_LAUNCHES = 2
_LAUNCHES_PER_LUCKY_ONE = 6
_SPREADS_PAST_THE_BOUND = 1.5
_SPREADS_PAST_THE_BASELINE = 2.5
_MARGIN_UNDER_LOAD = 1.3  # what the load has cost is only an estimate
_CONFIDENCE = 0.95  # of each end of an interval
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class LaunchFigures:
    """One metric's figure from each launch, and what is known of their noise."""

    metric: Metric
    figures: Sequence[float]
    max_launches: int
    effects: Sequence[MachineEffect] = ()
    recorded_spread: float | None = None
    recorded_launches: int = 1
    is_final: bool = False  # the launches come from a file, and no more can be had

    def weigh(self, side: Side, bound: float, tolerance: float = 0.0) -> Position:
        """Whether the figure keeps to `bound`. "unsure" asks for more launches."""
        metric, count = self.metric, len(self.figures)

        def is_beyond(figure: float, factor: float = 1.0) -> bool:
            # The margin moves the bound outwards, whatever its sign.
            outer = bound * factor if (side == "max") == (bound > 0) else bound / factor
            return figure > outer if side == "max" else figure < outer

        def has(launches: int) -> bool:
            # A smaller budget gives fewer verdicts, and never weaker ones.
            return count >= (min(launches, self.max_launches) if self.is_final else launches)

        if not is_beyond(typical(metric.name, self.figures)):
            return "within"
        # An exact metric that varied when it was recorded depends on something unseeded.
        if metric.kind == "exact" and not self.recorded_spread:
            needed = _MEMORY_LAUNCHES if metric.is_memory else 1
            if self.is_final or metric.name in METRICS:
                return "beyond" if self.is_final or has(needed) else "unsure"

        excused = self.excused(side)
        middle = typical(metric.name, excused)
        # A launch that only a faster machine kept within the bound does not speak for the code.
        worse = map(max if side == "max" else min, self.figures, excused)
        best = sorted(worse, reverse=side == "min")[count // _LAUNCHES_PER_LUCKY_ONE]
        noise = self._noise(recorded_spread(metric.name, excused))
        margin = 1 + max(
            _SPREADS_PAST_THE_BOUND * noise, _SPREADS_PAST_THE_BASELINE * noise - tolerance
        )
        if statistics.median(each.load for each in self.effects or [MachineEffect()]) > 1:
            margin = max(margin, _MARGIN_UNDER_LOAD)
        tiers = [
            (has(_NOISY_LAUNCHES), margin),
            (has(_GROSS_LAUNCHES), max(margin, _GROSS_FACTOR)),
            (self.is_final, max(margin, _UNMISTAKABLE_FACTOR)),
        ]
        is_shown = any(is_enough and is_beyond(middle, factor) for is_enough, factor in tiers)
        return "beyond" if is_shown and is_beyond(best) else "unsure"

    def is_explained_by_load(self, side: Side, bound: float) -> bool:
        """Others' load goes on, and explains the suspicion, so more launches would be wasted."""
        middle = typical(self.metric.name, self.excused(side))
        return (
            len(self.effects) >= _GROSS_LAUNCHES
            and all(each.load > 1 for each in self.effects[-_GROSS_LAUNCHES:])
            and (middle <= bound if side == "max" else middle >= bound)
        )

    @property
    def machine_speedup(self) -> float:
        """The factor by which a machine that has become faster may have shortened the times."""
        return 1 / min(
            1.0, statistics.median(each.drift for each in self.effects or [MachineEffect()])
        )

    def excused(self, side: Side) -> list[float]:
        """The figures, without whatever move towards `side` the machine may have caused."""
        is_slow_side = (side == "max") == (self.metric.better == "lower")
        sign = 1 if self.metric.better == "lower" else -1
        # A faster machine counts by half: the step may not have gained as the fixed work did.
        factors = [
            max(each.drift, math.sqrt(each.drift)) * each.load
            if is_slow_side
            else min(1.0, each.drift)
            for each in self.effects
        ] or [1.0] * len(self.figures)
        return [f / factor**sign for f, factor in zip(self.figures, factors, strict=True)]

    def interval(self, baseline: float) -> tuple[float, float] | None:
        """90% for the change from the baseline, as far as the launches' spread can tell."""
        count, middle = len(self.figures), statistics.median(self.figures)
        freedom = count + self.recorded_launches - 2
        if self.metric.kind != "timing" or freedom < 1 or min(middle, baseline) <= 0:
            return None
        own = _MAD_TO_DEVIATION * statistics.median(abs(f / middle - 1) for f in self.figures)
        error = self._noise(own if count > 1 else None) * math.hypot(
            count**-0.5, self.recorded_launches**-0.5
        )
        factor = math.exp(min(t_quantile(_CONFIDENCE, freedom) * error, 50))
        return middle / baseline / factor - 1, middle / baseline * factor - 1

    def _noise(self, own: float | None) -> float:
        """The spread of one launch, pooled over the recording and this run."""
        known = [spread for spread in (self.recorded_spread, own) if spread is not None]
        return math.hypot(*known) / math.sqrt(len(known)) if known else 0.0
