"""Stores one test's measurements as its baselines."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.errors import BaselineError
from pytest_recbench.judge import breakdown_store
from pytest_recbench.judge.baseline_format import entry_key
from pytest_recbench.judge.profile import Profile
from pytest_recbench.judge.recording import retired_entry, updated_entry
from pytest_recbench.judge.store import BaselineStore
from pytest_recbench.stack.launches import Series


def archive(
    store: BaselineStore, profile: Profile, file: Path, test: str, measured: Sequence[Series]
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
