"""The one policy for recording baselines, which an update and `recbench accept` share."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_recbench._aggregate.launches import Series
from pytest_recbench._baselines import breakdown_store
from pytest_recbench._baselines.baseline_format import entry_key
from pytest_recbench._baselines.entries import noisy_metrics, retired_entry, updated_entry
from pytest_recbench._baselines.store import BaselineStore
from pytest_recbench._core.hardware_profile import HardwareProfile
from pytest_recbench._judge.machine_state import is_disturbed
from pytest_recbench._judge.verdicts import Judgement
from pytest_recbench.errors import BaselineError
from pytest_recbench.results import Measurement


def obstacle(judgements: Iterable[Judgement]) -> str | None:
    """Why a test's measurements must not become its baselines."""
    return "it breaks a fixed limit" if any(each.breaks_a_limit for each in judgements) else None


def advice(launches: Sequence[Measurement]) -> list[str]:
    """What is wrong with these launches as a baseline."""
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


def record(
    store: BaselineStore,
    profile: HardwareProfile,
    file: Path,
    test: str,
    measured: Sequence[Series],
) -> list[str]:
    """Returns notes for the user. Measurements that the test no longer takes are retired."""
    by_key = {entry_key(test, each.measurement.result.name): each for each in measured}
    retired = store.load(profile, file).of_test(test).keys() - by_key.keys()
    updates = {key: functools.partial(updated_entry, each.launches) for key, each in by_key.items()}
    store.update(profile, file, {**dict.fromkeys(retired, retired_entry), **updates})
    breakdowns = {
        key: each.breakdown_to_store()
        for key, each in by_key.items()
        if not each.measurement.slowed_by
    }
    try:
        path = store.path(profile.name, file)
        breakdown_store.update(store.folder, path, dict.fromkeys(retired) | breakdowns)
    except BaselineError as error:
        return [f"No breakdown was recorded: {error}"]
    return []
