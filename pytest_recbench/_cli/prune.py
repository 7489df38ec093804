"""`recbench prune`: the baselines of tests that no longer exist."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Collection
from pathlib import Path

from pytest_recbench._baselines import breakdown_store
from pytest_recbench._baselines.baseline_format import BaselineFile, owner_of
from pytest_recbench._baselines.store import read_file, rewrite_file
from pytest_recbench._cli.project import Project, open_project
from pytest_recbench._core.text import count, printable
from pytest_recbench.errors import RecbenchError


def run(options: argparse.Namespace) -> int:
    project = open_project(options.pytest_args, collects=True)
    if not project.stored:
        print(f"There are no baselines in {project.baselines}.")
        return 0
    # After one error, the other files may have been collected in a state that hides their tests.
    removes = options.remove and not project.collected.failed
    total, unknown = 0, []
    for path, _, recorded_as in project.stored:
        file = project.renamed.get(recorded_as, recorded_as)
        if doubt := _doubt(project, file):
            unknown.append(doubt)
            continue
        tests = set(project.collected.benchmarks.get(str(file), ()))
        try:
            stale = _prune(project.baselines, path, tests, removes)
        except (RecbenchError, OSError) as error:
            unknown.append(f"{os.path.relpath(path)}: {error}")
            continue
        total += len(stale)
        for key in stale:
            print(printable(f"{os.path.relpath(path)}: {key}"))
    for reason in dict.fromkeys(unknown):
        print(printable(f"Not checked, and kept: {reason}"))
    for old, new in project.renamed.items():
        if any(each.path.exists() for each in project.stored if each.test_file == old):
            command = shlex.join(["recbench", "mv", os.path.relpath(old), os.path.relpath(new)])
            print(printable(f"A renamed file keeps the entries of its tests. Move them: {command}"))
    entries = count(total, "entry", "entries")
    if options.remove and not removes:
        print("Nothing was removed, because the collection had errors. See: pytest --collect-only")
    elif removes or not total:
        print(f"Removed {entries}." if total else "Nothing to prune.")
    else:
        print(f"{entries} without a test on this machine. To remove them: recbench prune --remove")
    return int(bool(unknown or project.collected.failed))


def _doubt(project: Project, file: Path) -> str | None:
    """Why the tests of this file are not known."""
    if not file.exists():
        return None
    if trouble := project.collected.trouble(file):
        return f"{os.path.relpath(file)} {trouble} when it is collected here"
    if str(file) not in project.collected.benchmarks:
        return f"pytest does not collect {os.path.relpath(file)}"
    return None


def _prune(folder: Path, path: Path, tests: Collection[str], removes: bool) -> list[str]:
    def is_stale(key: str) -> bool:
        return key not in tests and owner_of(key) not in tests

    def pruned(file: BaselineFile) -> BaselineFile:
        kept = {key: entry for key, entry in file.benchmarks.items() if key not in stale}
        return BaselineFile(kept, file.hardware)

    stale = dict.fromkeys(filter(is_stale, read_file(path).benchmarks))
    if removes:
        lines = list(filter(is_stale, breakdown_store.read_lines(path)))
        if stale:
            rewrite_file(path, pruned)
        if lines:
            breakdown_store.update(folder, path, dict.fromkeys(lines))
    return list(stale)
