"""The course of one distributed test: place it, launch until the verdict is firm, and record."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pytest

from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.conclusion import Conclusion, Ending
from pytest_recbench.hooks.marker import Spec, name_in_file
from pytest_recbench.hooks.options import SETTINGS
from pytest_recbench.judge.baseline_format import entry_key
from pytest_recbench.judge.recording import noisy_metrics, recordable, retired_entry, updated_entry
from pytest_recbench.judge.store import BaselinePair, BaselineStore
from pytest_recbench.judge.verdicts import (
    Check,
    Judgement,
    Rules,
    judge,
    steps_needed,
    without_measurements,
)
from pytest_recbench.launch.launcher import Launch, Launcher, Request
from pytest_recbench.launch.placement import CannotRunHere, place
from pytest_recbench.report.commands import update_command
from pytest_recbench.report.failure import failure_message
from pytest_recbench.report.outcome import BenchmarkOutcome, Finding
from pytest_recbench.report.progress import Progress
from pytest_recbench.results import Measurement
from pytest_recbench.stack.launches import stack_launches


@dataclass
class _Evidence:
    """A benchmark's launches so far."""

    last: Launch = field(default_factory=Launch)
    by_name: dict[str | None, list[Measurement]] = field(default_factory=dict)
    judgements: list[Judgement] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)  # recorded, but no longer measured

    def add(self, launch: Launch) -> None:
        names = [measurement.result.name for measurement in launch.measurements]
        if not names:
            raise RecbenchError(
                "the test uses the recbench fixture, but took no measurement: call recbench(fn)"
            )
        if self.by_name and names != list(self.by_name):
            raise RecbenchError(
                f"one launch took the measurements {list(self.by_name)}, and the next {names}"
            )
        for measurement in launch.measurements:
            if launch.was_debugged:
                measurement = replace(measurement, slowed_by="a debugger")
            self.by_name.setdefault(measurement.result.name, []).append(measurement)


class Course:
    def __init__(
        self, config: pytest.Config, specs: Mapping[pytest.Item, Spec], launcher: Launcher
    ) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._specs = specs
        self._numbers = {item: number for number, item in enumerate(specs)}
        self._launcher = launcher
        self._store = BaselineStore(self._settings.baselines, config.rootpath)

    def conclude(self, item: pytest.Item, plugin_timeout: float | None) -> Conclusion:
        spec, evidence = self._specs[item], _Evidence()
        ending = outcome = None
        try:
            request, notes = self._request(item, plugin_timeout)
            progress = Progress(self._config, item.nodeid)
            if spec.timed:
                self._gather(item, request, evidence, progress)
            else:
                evidence.last = self._launcher.launch(request, progress.show)
            if spec.timed and not evidence.last.culprit:
                outcome, ending = self._settle(item, request, evidence, notes)
        except CannotRunHere as reason:
            ending = Ending("skipped", "setup", str(reason))
        except RecbenchError as error:
            ending = Ending("failed", "call", f"recbench: {error}")
        conclusion = Conclusion.of_launch(evidence.last)
        conclusion.ending = conclusion.ending or ending
        conclusion.outcome = outcome.to_json() if outcome else None
        return conclusion

    def _request(
        self, item: pytest.Item, plugin_timeout: float | None
    ) -> tuple[Request, list[str]]:
        spec, settings, crew = self._specs[item], self._settings, self._launcher.crew
        sites = crew.sites(spec.world_size)
        nodes = len({post.node for post in crew.posts(spec.world_size)})
        placement = place(spec, settings, sites, nodes)
        start, start_note = self._launcher.choose_start(settings.start, placement.profile.device)
        timeout = spec.timeout or settings.timeout
        timeout = min(timeout, plugin_timeout) if plugin_timeout else timeout
        notes = [*placement.notes, *filter(None, [start_note])]
        if placement.world_size != spec.world_size:
            notes.append(f"Ran on all {placement.world_size} workers of the torchrun job.")
        return Request(self._numbers[item], placement, start, timeout, 1), notes

    def _gather(
        self, item: pytest.Item, request: Request, evidence: _Evidence, progress: Progress
    ) -> None:
        settings, test = self._settings, self._stored_name(item, request)
        rules = Rules(
            settings.command_line_tolerance,
            self._specs[item].tolerance,
            settings.ini_tolerance,
            settings.gate == "all",
            settings.max_launches,
        )
        baselines = (
            None if settings.smoke else self._store.load(request.placement.profile, item.path)
        )
        stored = baselines.of_test(test) if baselines else {}
        request = replace(request, min_steps=steps_needed(stored.values(), rules))
        count = 0
        while count == 0 or self._wants_more(evidence, count):
            count += 1
            purpose = "to confirm a change" if count > 1 else ""
            if settings.update and count <= settings.record_launches:
                purpose = f"of {settings.record_launches}"
            progress.prefix = f"launch {count} {purpose}".rstrip() + ": "
            evidence.last = self._launcher.launch(request, progress.show)
            if evidence.last.culprit:
                return
            evidence.add(evidence.last)
            evidence.judgements = [
                _judgement(launches, baselines, entry_key(test, name), rules)
                for name, launches in evidence.by_name.items()
            ]
            taken = {entry_key(test, name) for name in evidence.by_name}
            evidence.retired = sorted(k for k in stored.keys() - taken if stored[k].has_figures)
            evidence.judgements[0] = without_measurements(evidence.judgements[0], evidence.retired)

    def _wants_more(self, evidence: _Evidence, count: int) -> bool:
        settings = self._settings
        if settings.smoke or evidence.last.was_debugged:
            return False
        open_checks = [c for each in evidence.judgements for c in each.checks if not c.settled]
        if settings.update:
            if any(each.breaks_a_limit for each in evidence.judgements):
                return False
            if count < settings.record_launches:
                return True
            open_checks = [check for check in open_checks if check.against == "limit"]
        return bool(open_checks) and count < settings.max_launches

    def _settle(
        self, item: pytest.Item, request: Request, evidence: _Evidence, notes: list[str]
    ) -> tuple[BenchmarkOutcome, Ending | None]:
        settings, profile = self._settings, request.placement.profile
        test = self._stored_name(item, request)
        judgements = evidence.judgements
        records = settings.update and not any(each.breaks_a_limit for each in judgements)
        if records:
            updates = {
                entry_key(test, name): functools.partial(updated_entry, launches)
                for name, launches in evidence.by_name.items()
            }
            retired = dict.fromkeys(evidence.retired, retired_entry)
            self._store.update(profile, item.path, {**retired, **updates})
        elif settings.update:
            notes = [*notes, "A benchmark that breaks a fixed limit is not recorded."]
        if settings.smoke:
            notes = [*notes, "--recbench-smoke: one cold step each, and no verdicts."]
        elif settings.gate == "exact":
            notes = [*notes, "--recbench-gate=exact: timings are shown, but not gated."]

        findings = []
        for judgement, launches in zip(judgements, evidence.by_name.values(), strict=True):
            own_notes = _notes_of(launches)
            if records and (noisy := noisy_metrics(launches)):
                own_notes.append(
                    f"The launches disagreed on {' and '.join(noisy)}, so only large changes will "
                    "be caught. Record on a quieter machine, and seed all random data."
                )
            elif not settings.update:
                own_notes += self._other_hardware(item, request, judgement)
            recorded = {metric.kind for metric in recordable(launches)} if records else set()
            first = launches[0]
            findings.append(
                Finding(judgement, first.workload, first.versions, sorted(recorded), own_notes)
            )
        outcome = BenchmarkOutcome(
            item.nodeid,
            "measured",
            profile.name,
            profile.backend,
            request.start,
            findings,
            notes,
            update_command(self._config),
        )
        failing = [(each, checks) for each in findings if (checks := self._failing(each.judgement))]
        if not failing:
            return outcome, None
        message = failure_message(outcome, failing, update_command(self._config, item))
        return outcome, Ending("failed", "call", message)

    def _failing(self, judgement: Judgement) -> list[Check]:
        # An update accepts any change from the baseline, but not a broken limit.
        return [
            check
            for check in judgement.checks
            if check.verdict in self._settings.fail_on
            and (check.against == "limit" or not self._settings.update)
        ]

    def _stored_name(self, item: pytest.Item, request: Request) -> str:
        """A torchrun job of another size must not take the place of the test's own entries."""
        size = request.placement.world_size
        return name_in_file(item) + ("" if size == self._specs[item].world_size else f"@ws{size}")

    def _other_hardware(
        self, item: pytest.Item, request: Request, judgement: Judgement
    ) -> list[str]:
        if not any(c.verdict == "new" and c.kind == "timing" for c in judgement.checks):
            return []
        profile = request.placement.profile
        key = entry_key(self._stored_name(item, request), judgement.result.name)
        others = self._store.on_other_hardware(profile, item.path, key)
        if not others:
            return []
        return [f"No timings are recorded for {profile.name}, only for {', '.join(others)}."]


def _judgement(
    launches: Sequence[Measurement], baselines: BaselinePair | None, key: str, rules: Rules
) -> Judgement:
    if baselines is None:
        return Judgement(stack_launches([each.result for each in launches]), len(launches), ())
    return judge(launches, baselines[key], rules)


def _notes_of(launches: Sequence[Measurement]) -> list[str]:
    # What one launch in many reports, such as drift, was that launch's bad luck.
    counts = Counter(note for launch in launches for note in launch.notes)
    notes = [note for note, count in counts.items() if 2 * count >= len(launches)]
    if tracer := next((launch.slowed_by for launch in launches if launch.slowed_by), None):
        notes.append(f"Timings were neither judged nor recorded, because {tracer} slowed them.")
    return notes
