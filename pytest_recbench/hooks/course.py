"""The course of one distributed test: place it, and launch it until its verdict is firm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pytest

from pytest_recbench.against.side import BaseFails, BaseSide
from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.conclusion import Conclusion, Ending
from pytest_recbench.hooks.dossier import Dossier
from pytest_recbench.hooks.marker import Spec, name_in_file
from pytest_recbench.hooks.options import SETTINGS
from pytest_recbench.hooks.settlement import Settlement
from pytest_recbench.judge.rules import Rules
from pytest_recbench.judge.store import BaselineStore
from pytest_recbench.launch.launcher import Launcher, Request
from pytest_recbench.launch.order import Errand
from pytest_recbench.launch.placement import CannotRunHere, place
from pytest_recbench.launch.team import Launch
from pytest_recbench.report.failure import failure_message
from pytest_recbench.report.junit import junit_properties
from pytest_recbench.report.outcome import BenchmarkOutcome
from pytest_recbench.report.progress import Progress
from pytest_recbench.report.trace_file import trace_prefix, write_traces


@dataclass
class _Trial:
    item: pytest.Item
    request: Request
    progress: Progress
    notes: list[str]
    last: Launch = field(default_factory=Launch)


class Course:
    def __init__(
        self,
        config: pytest.Config,
        specs: Mapping[pytest.Item, Spec],
        launcher: Launcher,
        base: BaseSide | None = None,
    ) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._specs = specs
        self._numbers = {item: number for number, item in enumerate(specs)}
        self._launcher = launcher
        self._base = base
        self._store = BaselineStore(self._settings.baselines, config.rootpath)

    def conclude(self, item: pytest.Item, plugin_timeout: float | None) -> Conclusion:
        trial = ending = outcome = None
        try:
            trial = self._trial(item, plugin_timeout)
            if self._specs[item].timed:
                outcome = self._benchmark(trial)
            else:
                self._choose_start(trial, None)
                trial.last = self._launcher.launch(trial.request, trial.progress.show)
        except CannotRunHere as reason:
            ending = Ending("skipped", "setup", str(reason))
        except RecbenchError as error:
            ending = Ending("failed", "call", f"recbench: {error}")
        conclusion = Conclusion.of_launch(trial.last if trial else Launch())
        if outcome:
            conclusion.outcome = outcome.to_json()
            conclusion.properties += junit_properties(outcome)
            if any(finding.failing for finding in outcome.findings):
                ending = Ending("failed", "call", failure_message(outcome))
        conclusion.ending = conclusion.ending or ending
        return conclusion

    def _trial(self, item: pytest.Item, plugin_timeout: float | None) -> _Trial:
        spec, settings, crew = self._specs[item], self._settings, self._launcher.crew
        sites = crew.sites(spec.world_size)
        nodes = len({post.node for post in crew.posts(spec.world_size)})
        placement = place(spec, settings, sites, nodes)
        timeout = spec.timeout or settings.timeout
        timeout = min(timeout, plugin_timeout) if plugin_timeout else timeout
        notes = list(placement.notes)
        if placement.world_size != spec.world_size:
            notes.append(f"Ran on all {placement.world_size} workers of the torchrun job.")
        request = Request(self._numbers[item], placement, settings.start, timeout)
        return _Trial(item, request, Progress(self._config, item.nodeid), notes)

    def _choose_start(self, trial: _Trial, obstacle: str | None) -> None:
        device = trial.request.placement.profile.device
        start, note = self._launcher.choose_start(self._settings.start, device, obstacle)
        trial.request = replace(trial.request, start=start)
        trial.notes += filter(None, [note])

    def _benchmark(self, trial: _Trial) -> BenchmarkOutcome | None:
        """None where a rank went wrong."""
        settings, dossier = self._settings, self._open_dossier(trial)
        self._choose_start(trial, self._pair(self._base, trial, dossier) if self._base else None)
        while dossier.count == 0 or (dossier.wants_more(settings) and not trial.last.was_debugged):
            trial.progress.prefix = self._purpose(dossier.count + 1)
            trial.last = self._launcher.launch(trial.request, trial.progress.show)
            if trial.last.culprit:
                return None
            if trial.last.base:
                _hear_base(trial.last.base, trial, dossier)
            dossier.add(trial.last)
        settlement = Settlement(trial.item, dossier, trial.request, self._store, trial.notes)
        explanation = None
        if settlement.wants_explanation or settings.trace:
            explanation = self._explain(trial, settlement.wants_explanation)
        return settlement.settle(explanation, self._base.label if self._base else None)

    def _open_dossier(self, trial: _Trial) -> Dossier:
        settings, spec = self._settings, self._specs[trial.item]
        placement = trial.request.placement
        # A torchrun job of another size must not take the place of the test's own entries.
        suffix = "" if placement.world_size == spec.world_size else f"@ws{placement.world_size}"
        test = name_in_file(trial.item) + suffix
        rules = Rules(
            settings.command_line_tolerance,
            spec.tolerance,
            settings.ini_tolerance,
            settings.gate == "all",
            settings.max_launches,
        )
        baselines = None if settings.smoke else self._store.load(placement.profile, trial.item.path)
        min_steps = rules.steps_needed(baselines.of_test(test).values() if baselines else ())
        trial.request = replace(trial.request, errand=Errand(min_steps, verifies=True))
        return Dossier(test, rules, baselines, settings.has_base)

    def _pair(self, base: BaseSide, trial: _Trial, dossier: Dossier) -> str | None:
        """Find the test in the base. Returns why the base's ranks cannot be forked, if so."""
        try:
            theirs = base.find(trial.item, trial.progress.show)
        except BaseFails as failure:
            dossier.base_changes.append(f"the base cannot run: {failure}")
            return None
        trial.notes += base.notes
        if theirs is None:
            return None
        for key, value in theirs.needs.items():
            if (ours := getattr(self._specs[trial.item], key)) != value:
                dossier.base_changes.append(f"{key} was {value}, and is now {ours}")
        if dossier.base_changes:
            return None
        trial.request = replace(trial.request, rival=theirs.rival)
        return theirs.fork_obstacle and f"in the base, {theirs.fork_obstacle}"

    def _purpose(self, launch: int) -> str:
        settings = self._settings
        if settings.update and launch <= settings.record_launches:
            return f"launch {launch} of {settings.record_launches}: "
        if settings.has_base:
            return f"launch {launch} of at most {settings.max_launches}: "
        return f"launch {launch}{' to confirm a change' * (launch > settings.min_launches)}: "

    def _explain(self, trial: _Trial, profiles: bool) -> Launch | None:
        """A launch of its own, so that neither a profiler nor its crash can touch a verdict."""
        folder = self._settings.trace
        prefix = folder and trace_prefix(folder, trial.item.nodeid)
        errand = replace(
            trial.request.errand, explains=profiles, trace_prefix=str(prefix) if prefix else None
        )
        trial.progress.prefix = "a launch to profile the step: "
        launch = self._launcher.launch(replace(trial.request, errand=errand), trial.progress.show)
        if culprit := launch.culprit or (launch.base and launch.base.culprit):
            cause = culprit.text.partition("\n")[0]
            trial.notes.append(f"{trial.item.name} could not be profiled: {cause}")
            return None
        if prefix:
            write_traces(prefix, launch.traces, launch.base.traces if launch.base else [])
            trial.notes.append(f"Traces for Perfetto are in {folder}.")
        return launch


def _hear_base(launch: Launch, trial: _Trial, dossier: Dossier) -> None:
    if launch.leak:
        raise RecbenchError(f"the base cannot be told apart from the work tree: {launch.leak}")
    # Once is enough: every launch loads the same.
    trial.request = replace(trial.request, errand=replace(trial.request.errand, verifies=False))
    if culprit := launch.culprit:
        trial.request = replace(trial.request, rival=None)
        if culprit.kind in ("skipped", "xfailed"):
            trial.notes.append(f"The base {culprit.kind} {trial.item.name}: {culprit.text}")
        else:
            dossier.base_changes.append(f"the test fails on the base: {culprit.text}")
