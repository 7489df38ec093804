"""Benchmarks that the baselines or the base have, and this run lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from pytest_recbench._baselines.baseline_format import owner_of
from pytest_recbench._baselines.folder import StoredFile, stored_files
from pytest_recbench._baselines.store import read_file
from pytest_recbench._core.metrics import MISSING
from pytest_recbench._core.options import SETTINGS
from pytest_recbench._core.selection import selected_paths
from pytest_recbench._judge.outcome import BenchmarkOutcome
from pytest_recbench._session.inventory import BaseInventory, Collected
from pytest_recbench._session.renames import renamed_files
from pytest_recbench.errors import RecbenchError


class MissingFinder:
    def __init__(
        self, config: pytest.Config, collected: Collected, outcomes: Sequence[BenchmarkOutcome]
    ) -> None:
        self._rootdir = config.rootpath
        self._settings = settings = config.stash[SETTINGS]
        self._collected = collected
        self._selected = selected_paths(config)
        self._families = {each.profile.family for each in outcomes if each.profile}
        # A shell's pattern cannot name a file that is gone. A run of unit tests is left in peace.
        is_a_gate = bool(outcomes) or settings.only or MISSING in settings.fail_on
        self._minds_any_gone_file = is_a_gate and bool(self._selected)

    def from_baselines(self) -> list[BenchmarkOutcome]:
        stored = stored_files(self._settings.baselines, self._rootdir)
        stored = [each for each in stored if self._may_matter(each.test_file)]
        renamed = renamed_files(stored, self._rootdir)
        found = {
            outcome.id: outcome
            for each in stored
            for outcome in self._of_stored(each, renamed.get(each.test_file, each.test_file))
        }
        return list(found.values())

    def from_base(self, base: BaseInventory) -> list[BenchmarkOutcome]:
        found = []
        for file, tests in base.benchmarks.items():
            old, now = Path(file), Path(base.renamed.get(file, file))
            if self._is_known(now) or self._is_lost(old, now) or self._is_dropped(now):
                ours = set(self._collected.benchmarks.get(str(now), ()))
                found += [self._outcome(old, now, t, base.label) for t in tests if t not in ours]
        return found

    def _of_stored(self, stored: StoredFile, now: Path) -> Iterator[BenchmarkOutcome]:
        old = stored.test_file
        if not (self._is_known(now) or self._is_lost(old, now)):
            return
        ours = set(self._collected.benchmarks.get(str(now), ()))
        try:
            entries = read_file(stored.path).benchmarks
        except (RecbenchError, OSError) as error:
            if not ours:  # or else those tests fail with this cause
                reason = f"cannot read {os.path.relpath(stored.path)}: {error}"
                yield BenchmarkOutcome(self._id(old), MISSING, reason=reason)
            return
        # Other hardware may give a function other parameters.
        is_here = not self._families or f"{stored.profile}-".startswith(
            tuple(f"{family}-" for family in self._families)
        )
        functions = {test.partition("[")[0] for test in ours}
        for key, entry in entries.items():
            test = owner_of(key)
            is_absent = test not in ours if is_here else test.partition("[")[0] not in functions
            if is_absent and any(each.value is not None for each in entry.metrics.values()):
                yield self._outcome(old, now, test, None)

    def _may_matter(self, file: Path) -> bool:
        return self._is_known(file) or not file.exists()

    def _is_known(self, file: Path) -> bool:
        """Whether this run has seen all the tests that the file gives here."""
        if self._collected.trouble(file):
            return self._is_selected(file)
        return str(file) in self._collected.benchmarks

    def _is_selected(self, file: Path) -> bool:
        return any(map(file.is_relative_to, self._selected))

    def _is_lost(self, old: Path, now: Path) -> bool:
        """Whether it was deleted, or renamed to something that this run does not collect."""
        if old.exists() or (old != now and self._collected.is_narrowed):
            return False
        return self._is_selected(old) or (old == now and self._minds_any_gone_file)

    def _is_dropped(self, file: Path) -> bool:
        """For a file that the base has collected with the same command."""
        return self._is_selected(file) and not self._collected.is_narrowed

    def _outcome(self, old: Path, now: Path, test: str, base: str | None) -> BenchmarkOutcome:
        file = "its file" if old == now else f"its file, which is now {self._id(now)},"
        if not now.exists():
            cause = "is gone"
        elif trouble := self._collected.trouble(now):
            cause = f"{trouble} when it is collected"
        elif str(now) in self._collected.benchmarks:
            cause = "has no such benchmark"
        else:
            cause = "is not collected"
        reason = f"{'the base has' if base else 'the baselines have'} it, but {file} {cause}"
        return BenchmarkOutcome(f"{self._id(old)}::{test}", MISSING, base=base, reason=reason)

    def _id(self, file: Path) -> str:
        return Path(os.path.relpath(file, self._rootdir)).as_posix()
