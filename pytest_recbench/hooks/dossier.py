"""All launches of one benchmark so far, and whether they are enough."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.options import Settings
from pytest_recbench.judge.baseline_format import entry_key
from pytest_recbench.judge.rules import Rules
from pytest_recbench.judge.store import BaselinePair
from pytest_recbench.judge.verdicts import Judgement, as_baseline, judge, voided
from pytest_recbench.launch.team import Launch
from pytest_recbench.results import Measurement
from pytest_recbench.stack.launches import stack_launches

_ByName = dict[str | None, list[Measurement]]


@dataclass
class Dossier:
    test: str  # its name in baseline files
    rules: Rules
    baselines: BaselinePair | None  # None: nothing is judged
    has_base: bool
    count: int = 0
    ours: _ByName = field(default_factory=dict)
    base: _ByName = field(default_factory=dict)
    base_changes: list[str] = field(default_factory=list)  # why the base cannot be compared
    judgements: dict[str | None, Judgement] = field(default_factory=dict)

    @property
    def retired(self) -> list[str]:
        """The keys of measurements that the baseline or the base has, and the test no longer."""
        if self.has_base or self.baselines is None:
            before = {entry_key(self.test, name) for name in self.base}
        else:
            before = {
                k for k, each in self.baselines.of_test(self.test).items() if each.has_figures
            }
        return sorted(before - {entry_key(self.test, name) for name in self.ours})

    @property
    def breaks_a_limit(self) -> bool:
        return any(each.breaks_a_limit for each in self.judgements.values())

    def add(self, launch: Launch) -> None:
        if not launch.measurements:
            raise RecbenchError(
                "the test uses the recbench fixture, but took no measurement: call recbench(fn)"
            )
        self.count += 1
        _file(launch, self.ours, "one launch")
        if launch.base and not launch.base.culprit:
            _file(launch.base, self.base, "one launch of the base")
        else:
            self.base = {}
        self.judgements = {name: self._judgement(name) for name in self.ours}
        first = next(iter(self.ours))
        changes = [f"{key} is no longer measured" for key in self.retired]
        self.judgements[first] = voided(self.judgements[first], self.base_changes + changes)

    def wants_more(self, settings: Settings) -> bool:
        if settings.smoke or (settings.update and self.breaks_a_limit):
            return False
        least = settings.record_launches if settings.update else 1
        if self.count < max(least, settings.min_launches):
            return True
        waiting = []
        for judgement in self.judgements.values():
            # Once one metric has surely regressed, timings are not worth their many launches.
            is_lost = any(c.verdict == "regressed" and c.settled for c in judgement.checks)
            for check in (each for each in judgement.checks if not each.settled):
                is_moot = settings.update or (is_lost and check.kind == "timing")
                waiting.append(check.against == "limit" or not is_moot)
        return any(waiting) and self.count < settings.max_launches

    def _judgement(self, name: str | None) -> Judgement:
        launches, base = self.ours[name], self.base.get(name, [])
        if self.baselines is None:
            return Judgement(stack_launches([each.result for each in launches]), len(launches), ())
        baseline = self.baselines[entry_key(self.test, name)]
        if self.has_base:
            baseline = as_baseline(base, baseline)
        return judge(launches, baseline, self.rules, base)


def _file(launch: Launch, by_name: _ByName, what: str) -> None:
    names = [measurement.result.name for measurement in launch.measurements]
    if by_name and names != list(by_name):
        raise RecbenchError(f"{what} took the measurements {list(by_name)}, and the next {names}")
    for measurement in launch.measurements:
        if launch.was_debugged:
            measurement = replace(measurement, slowed_by="a debugger")
        by_name.setdefault(measurement.result.name, []).append(measurement)
