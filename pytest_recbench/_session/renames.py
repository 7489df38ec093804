"""Test files that have moved since their baselines were recorded."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench._against import git
from pytest_recbench._baselines.folder import StoredFile, stored_files
from pytest_recbench._baselines.moves import Move
from pytest_recbench._baselines.store import BaselineStore, profile_folders
from pytest_recbench.errors import BaselineError, RecbenchError


def renamed_files(stored: Sequence[StoredFile], rootdir: Path) -> dict[Path, Path]:
    """The present path of each test file that has baselines under an earlier one."""
    gone = {each.test_file for each in stored if not each.test_file.exists()}
    return git.whereabouts(gone, rootdir) if gone else {}


def open_store(folder: Path, rootdir: Path) -> BaselineStore:
    renamed = renamed_files(stored_files(folder, rootdir), rootdir)
    return BaselineStore(folder, rootdir, {new: old for old, new in renamed.items()})


def follow_rename(store: BaselineStore, file: Path, *, moves: bool) -> list[str]:
    """Returns notes for the user. Whatever records a renamed file `moves` its entries first."""
    if (old := store.earlier_paths.get(file)) is None:
        return []
    names = [os.path.relpath(each) for each in (old, file)]
    if not moves:
        command = shlex.join(["recbench", "mv", *names])
        return [f"{names[1]} has its baselines under its earlier name. To move them: {command}"]
    for profile in profile_folders(store.folder):
        move = Move(store.path(profile.name, old), store.path(profile.name, file))
        try:
            move.apply(store.folder, replaces=False)
        except (RecbenchError, OSError) as error:
            raise BaselineError(f"cannot move {move.source} to {move.target}: {error}") from None
    return [f"The baselines of {names[0]} were moved to its new name, {names[1]}."]
