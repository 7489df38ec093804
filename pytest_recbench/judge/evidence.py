"""When launches are enough to say that a figure is beyond a bound.

Steps of one launch share its luck, so the launch is the unit of evidence. docs/baselines.md
explains the rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from pytest_recbench.metrics import METRICS, Metric
from pytest_recbench.stack.launches import spread, typical

Finding = Literal["within", "beyond", "unsure"]

_NOISY_LAUNCHES = 5
_GROSS_LAUNCHES = 3
_GROSS_FACTOR = 2.0
_MEMORY_LAUNCHES = 2
_LAUNCHES_PER_LUCKY_ONE = 6
_SPREADS_OF_MARGIN = 2.5  # launches in a row understate the drift between two runs


def weigh(
    metric: Metric,
    figures: Sequence[float],
    side: Literal["min", "max"],
    bound: float,
    recorded_spread: float,
    max_launches: int,
) -> Finding:
    """Whether one figure from each launch keeps to `bound`. "unsure" asks for more launches."""

    def is_beyond(figure: float, factor: float = 1.0) -> bool:
        # The margin moves the bound outwards, whatever its sign.
        outer = bound * factor if (side == "max") == (bound > 0) else bound / factor
        return figure > outer if side == "max" else figure < outer

    def has(launches: int) -> bool:
        return len(figures) >= min(launches, max_launches)

    if not is_beyond(typical(metric.name, figures)):
        return "within"
    # An exact metric that varied when it was recorded depends on something unseeded.
    if metric.kind == "exact" and metric.name in METRICS and not recorded_spread:
        return "beyond" if has(_MEMORY_LAUNCHES if metric.is_memory else 1) else "unsure"

    best_first = sorted(figures, reverse=side == "min")
    witness = best_first[len(figures) // _LAUNCHES_PER_LUCKY_ONE]
    # Without the worst launch: a very slow one is no argument against a slowdown.
    noise = math.hypot(recorded_spread, spread(best_first[:-1]) or 0.0)
    margin = 1 + _SPREADS_OF_MARGIN * noise
    if has(_NOISY_LAUNCHES) and is_beyond(witness, margin):
        return "beyond"
    if has(_GROSS_LAUNCHES) and is_beyond(witness, max(margin, _GROSS_FACTOR)):
        return "beyond"
    return "unsure"
