"""After a benchmark's last launch: record it, explain it, and decide whether it fails."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_recbench.errors import BaselineError
from pytest_recbench.hooks.dossier import Dossier
from pytest_recbench.hooks.options import SETTINGS
from pytest_recbench.judge import breakdown_store
from pytest_recbench.judge.archive import archive
from pytest_recbench.judge.baseline_format import Entry, Stored, entry_key
from pytest_recbench.judge.explanation import Reference, explain
from pytest_recbench.judge.machine_state import is_disturbed
from pytest_recbench.judge.recording import noisy_metrics, recordable
from pytest_recbench.judge.store import Baseline, BaselineStore
from pytest_recbench.launch.launcher import Request
from pytest_recbench.launch.team import Launch
from pytest_recbench.report.commands import update_command
from pytest_recbench.report.outcome import Before, BenchmarkOutcome, Finding
from pytest_recbench.results import Breakdown, Measurement
from pytest_recbench.stack.launches import Series


class Settlement:
    def __init__(
        self,
        item: pytest.Item,
        dossier: Dossier,
        request: Request,
        store: BaselineStore,
        notes: list[str],
    ) -> None:
        self._item = item
        self._settings = item.config.stash[SETTINGS]
        self._dossier = dossier
        self._start = request.start
        self._profile = request.placement.profile
        self._store = store
        self._notes = notes
        self._records = self._settings.update and not dossier.breaks_a_limit

    @property
    def wants_explanation(self) -> bool:
        if self._settings.no_explain:
            return False
        launches = [launch for each in self._dossier.ours.values() for launch in each]
        if any(launch.slowed_by for launch in launches) or not any(
            launch.result.steps for launch in launches
        ):
            return False
        alarming = {"regressed", *({"inconclusive"} & set(self._settings.fail_on))}
        verdicts = {judgement.verdict for judgement in self._dossier.judgements.values()}
        return self._records or self._settings.explain or bool(verdicts & alarming)

    def settle(self, profiled: Launch | None, base: str | None) -> BenchmarkOutcome:
        settings, config = self._settings, self._item.config
        ours, theirs = _breakdowns(profiled), _breakdowns(profiled and profiled.base)
        series = {
            name: Series.of(launches, ours.get(name))
            for name, launches in self._dossier.ours.items()
        }
        findings = [self._finding(name, series, theirs.get(name), base) for name in series]
        if self._records:
            test, measured = self._dossier.test, list(series.values())
            self._notes += archive(self._store, self._profile, self._item.path, test, measured)
        elif settings.update:
            self._notes.append("A benchmark that breaks a fixed limit is not recorded.")
        if settings.smoke:
            self._notes.append("--recbench-smoke: one cold step each, and no verdicts.")
        elif settings.gate == "exact":
            self._notes.append("--recbench-gate=exact: timings are shown, but not gated.")
        return BenchmarkOutcome(
            self._item.nodeid,
            "measured",
            Path(os.path.relpath(self._item.path, config.rootpath)).as_posix(),
            self._profile,
            self._start,
            base,
            findings,
            list(dict.fromkeys(self._notes)),
            update_command(config),
            update_command(config, self._item),
            self._dossier.test,
            os.path.relpath(self._store.folder, config.rootpath),
            settings.smoke,
        )

    def _finding(
        self,
        name: str | None,
        series: dict[str | None, Series],
        base_breakdown: Breakdown | None,
        base: str | None,
    ) -> Finding:
        dossier, settings, own = self._dossier, self._settings, series[name]
        launches, judgement = dossier.ours[name], dossier.judgements[name]
        key = entry_key(dossier.test, name)
        baseline = dossier.baselines[key] if dossier.baselines else Baseline(self._profile.device)
        if base is None:
            reference = self._recorded_reference(key) if own.measurement.breakdown else None
            before = Before.of_baseline(baseline, reference)
        else:
            reference = Reference(base, base_breakdown, in_turns=True) if base_breakdown else None
            before = Before.of_launches(dossier.base.get(name, ()))
        finding = Finding(
            judgement,
            own,
            sorted({metric.kind for metric in recordable(launches)} if self._records else ()),
            _notes_of(launches) + self._advice(name),
            before,
            explain(judgement, own.measurement, reference, [s.measurement for s in series.values()])
            if not self._records or own.measurement.is_variant
            else None,
            self._tolerances(launches[0], baseline),
        )
        return finding.gated(self._item.nodeid, settings.fail_on, settings.accept, settings.update)

    def _recorded_reference(self, key: str) -> Reference | None:
        try:
            found = breakdown_store.load(self._store, self._profile, self._item.path, key)
        except BaselineError as error:
            self._notes.append(f"Causes are not ranked: {error}")
            return None
        return found and Reference("the recording", found[0], has_times=found[1])

    def _tolerances(self, launch: Measurement, baseline: Baseline) -> dict[str, float]:
        """Those that the user chose, for `recbench compare`."""
        found = {}
        for name, metric in launch.definitions.items():
            stored = (baseline.home_of(metric) or Entry()).metrics.get(name, Stored())
            tolerance = self._dossier.rules.tolerance(metric, stored)
            if tolerance and tolerance.source != "the default":
                found[name] = tolerance.share
        return found

    def _advice(self, name: str | None) -> list[str]:
        dossier, profile = self._dossier, self._profile
        launches = dossier.ours[name]
        if self._records:
            notes = []
            if noisy := noisy_metrics(launches):
                notes.append(
                    f"The launches disagreed on {' and '.join(noisy)}, so only large changes will "
                    "be caught. Record on a quieter machine, and seed all random data."
                )
            if is_disturbed(launches):
                notes.append(
                    "Other processes used the ranks' cores during the recording. Unless they are "
                    "the test's own, record again on an idle machine."
                )
            return notes
        if dossier.base:
            return _tracer_note(dossier.base.get(name, ()))
        checks = dossier.judgements[name].checks
        is_new = any(check.verdict == "new" and check.kind == "timing" for check in checks)
        if is_new and not (dossier.has_base or self._settings.update):
            key = entry_key(dossier.test, name)
            if others := self._store.on_other_hardware(profile, self._item.path, key):
                return [
                    f"No timings are recorded for {profile.name}, only for {', '.join(others)}."
                ]
        return []


def _breakdowns(launch: Launch | None) -> dict[str | None, Breakdown | None]:
    return {each.result.name: each.breakdown for each in launch.measurements} if launch else {}


def _notes_of(launches: Sequence[Measurement]) -> list[str]:
    # What one launch in many reports, such as drift, was that launch's bad luck.
    counts = Counter(note for launch in launches for note in launch.notes)
    notes = [note for note, count in counts.items() if 2 * count >= len(launches)]
    return notes + _tracer_note(launches)


def _tracer_note(launches: Sequence[Measurement]) -> list[str]:
    if tracer := next((launch.slowed_by for launch in launches if launch.slowed_by), None):
        return [f"Timings were neither judged nor recorded, because {tracer} slowed them."]
    return []
