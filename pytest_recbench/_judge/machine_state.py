"""How much of a timing the machine's state may explain. By itself that neither raises an alarm
nor turns a slow figure into a pass."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pytest_recbench._baselines.baseline_format import Entry
from pytest_recbench._core.metrics import METRICS, RATIOS, Metric
from pytest_recbench.results import Measurement

# A step is part interpreter and part memory traffic.
_WEIGHTS = {"python_ms": 2 / 3, "copy_ms": 1 / 3}
_DISTURBING_SHARE = 0.06
_MOST_EXCUSED_SHARE = 0.9
_CACHE_COST = 0.5  # others also empty the caches, which shows as our own CPU time
_NOTABLE_DRIFT = 0.1


class MachineEffect(NamedTuple):
    """Factors on the time of one launch."""

    drift: float = 1.0  # of the machine's speed, since the recording
    load: float = 1.0  # from other processes on the ranks' cores


def machine_effect(metric: Metric, launch: Measurement, entry: Entry) -> MachineEffect:
    if metric.kind != "timing" or metric.name in RATIOS:
        return MachineEffect()  # a ratio's two sides met the same machine
    return MachineEffect(_drift(launch, entry), _load(metric, launch, entry.machine))


def describe(launches: Sequence[Measurement], entry: Entry) -> list[str]:
    """What a reader should know about the machine, beside a suspicious timing."""
    lines = []
    drift = statistics.median(_drift(launch, entry) for launch in launches)
    if drift > 1 + _NOTABLE_DRIFT:
        lines.append(f"The machine did fixed work {drift - 1:.0%} slower than at the recording.")
    elif drift < 1 / (1 + _NOTABLE_DRIFT):
        lines.append(
            f"The machine did fixed work in {1 - drift:.0%} less time than at the recording."
        )
    share = statistics.median(_added_share(launch, entry.machine) for launch in launches)
    if share > _DISTURBING_SHARE:
        lines.append(f"Other processes took {share:.0%} of a rank's cores during the timing.")
    return lines


def is_disturbed(launches: Sequence[Measurement]) -> bool:
    return statistics.median(_added_share(launch, {}) for launch in launches) > _DISTURBING_SHARE


def _drift(launch: Measurement, entry: Entry) -> float:
    now, then = launch.machine, entry.machine
    # Another Python runs the fixed work at another speed, and its effects are to be gated.
    same_python = _minor(launch.versions.get("python")) == _minor(entry.versions.get("python"))
    if not (same_python and all(now.get(name) and then.get(name) for name in _WEIGHTS)):
        return 1.0
    return math.prod(math.pow(now[name] / then[name], weight) for name, weight in _WEIGHTS.items())


def _minor(version: Any) -> list[str]:
    return str(version).split(".")[:2]


def _added_share(launch: Measurement, then: Mapping[str, float]) -> float:
    """Load that the recording had too is probably the test's own, such as a data loader's."""
    return launch.machine.get("others_share", 0) - then.get("others_share", 0)


def _load(metric: Metric, launch: Measurement, then: Mapping[str, float]) -> float:
    share, state = _added_share(launch, then), launch.machine
    mean = state.get("mean_step_ms")
    if share <= _DISTURBING_SHARE or not (mean and state.get("others_share")):
        return 1.0
    # Ranks wait for each other, so time taken from any one of them may be lost to all. But no more
    # is lost than they waited for a core, and a step needs at least its own CPU time.
    lost = mean * min(
        state.get("others_sum", 0) * share / state["others_share"], _MOST_EXCUSED_SHARE
    )
    undisturbed = max(state.get("cpu_step_ms", 0), mean - min(lost, state.get("waited_ms", lost)))
    seen = mean
    if metric.name in METRICS and metric.name.startswith("latency_p"):
        # One step can have taken a whole block's waiting, but no more.
        seen = launch.result[metric.name]
        undisturbed = max(undisturbed, seen - state.get("longest_wait_ms", seen))
    return max(1.0, seen / undisturbed) * (1 + _CACHE_COST * share)
