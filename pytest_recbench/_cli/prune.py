"""`recbench prune`: the baselines of tests that no longer exist."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_recbench._baselines import breakdown_store
from pytest_recbench._baselines.baseline_format import BaselineFile, parse, render
from pytest_recbench._core.files import write_atomically, write_lock
from pytest_recbench._core.markers import name_in_file, spec_of
from pytest_recbench._core.options import DEVICES, SETTINGS
from pytest_recbench._core.text import count, printable
from pytest_recbench.errors import RecbenchError


class _Inventory:
    """A plugin that collects the files which have baselines, whatever is selected or deselected."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.test_files: dict[Path, Path] = {}  # by baseline file
        self.items: list[pytest.Item] = []
        self.collected: set[Path] = set()
        self.doubtful: set[Path] = set()  # in which something failed or skipped

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        config = session.config
        self.folder = config.stash[SETTINGS].baselines
        # A `compare` stores no timings, so its breakdowns may have no baseline file beside them.
        beside = self.folder.glob(f"*/**/*{breakdown_store.SUFFIX}")
        implied = (
            Path(f"{str(path).removesuffix(breakdown_store.SUFFIX)}.json") for path in beside
        )
        for path in sorted({*self.folder.glob("*/**/*.json"), *implied}):
            profile, *parts = path.relative_to(self.folder).with_suffix(".py").parts
            if profile.partition("-")[0] in DEVICES:
                relative = Path(*(".." if part == "_up_" else part for part in parts))
                self.test_files[path] = Path(os.path.normpath(config.rootpath / relative))
        config.args = sorted({str(file) for file in self.test_files.values() if file.exists()})
        return None if config.args else True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.items.append(item)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self.collected.add(collector.path)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self.doubtful.add(collector.path)
        return report


def run(options: argparse.Namespace) -> int:
    inventory, output = _Inventory(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        pytest.main(["--collect-only", "-q", *options.pytest_args], plugins=[inventory])
    if inventory.folder is None:
        raise RecbenchError(f"pytest did not start:\n{output.getvalue().strip()}")
    if not inventory.test_files:
        print(f"There are no baselines in {inventory.folder}.")
        return 0
    benchmarks: dict[Path, set[str]] = {}
    for item in inventory.items:
        if (spec := spec_of(item)) and spec.timed:
            benchmarks.setdefault(item.path, set()).add(name_in_file(item))
    total, unknown = 0, []
    for path, file in inventory.test_files.items():
        if file.exists() and (file in inventory.doubtful or file not in inventory.collected):
            unknown.append(f"{os.path.relpath(file)} fails or skips when it is collected here")
            continue
        try:
            stale = _prune(inventory.folder, path, benchmarks.get(file, set()), options.remove)
        except (RecbenchError, OSError) as error:
            unknown.append(f"{os.path.relpath(path)}: {error}")
            continue
        total += len(stale)
        for key in stale:
            print(printable(f"{os.path.relpath(path)}: {key}"))
    for reason in dict.fromkeys(unknown):
        print(printable(f"Not checked, and kept: {reason}"))
    entries = count(total, "entry", "entries")
    if options.remove or not total:
        print(f"Removed {entries}." if total else "Nothing to prune.")
    else:
        print(f"{entries} without a test on this machine. To remove them: recbench prune --remove")
    return int(bool(unknown))


def _prune(folder: Path, path: Path, tests: set[str], removes: bool) -> list[str]:
    with write_lock(path):
        file = parse(path.read_bytes()) if path.exists() else BaselineFile()
        stale = [key for key in file.benchmarks if not _owners(key) & tests]
        if removes and stale:
            kept = {key: entry for key, entry in file.benchmarks.items() if key not in stale}
            if kept:
                write_atomically(path, render(BaselineFile(kept, file.hardware)))
            else:
                path.unlink()
    if removes and (lines := [k for k in breakdown_store.keys(path) if not _owners(k) & tests]):
        breakdown_store.update(folder, path, dict.fromkeys(lines))
    return stale


def _owners(key: str) -> set[str]:
    """The tests that could have this key: it may end in a job's size and a measurement's name."""
    return {re.sub(r"@ws\d+$", "", text) for text in (key, re.sub(r"#[^#\]]*$", "", key))}
