"""Asks pytest where the project and its baselines are, and which benchmarks it has."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_recbench._baselines.folder import StoredFile, stored_files
from pytest_recbench._core.options import SETTINGS
from pytest_recbench._session.inventory import Collected, Inventory
from pytest_recbench._session.renames import renamed_files
from pytest_recbench.errors import RecbenchError

_LOG_LINES = 25


@dataclass(frozen=True)
class Project:
    rootdir: Path
    baselines: Path
    stored: list[StoredFile]
    renamed: dict[Path, Path]  # the present path of each test file that has moved
    collected: Collected


class _Chooser:
    """A plugin that collects the files which have baselines, whatever the options select."""

    def __init__(self, collects: bool) -> None:
        self._collects = collects
        self.found: tuple[Path, Path, list[StoredFile], dict[Path, Path]] | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(lf=False, maxfail=0, pyargs=False)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        config = session.config
        folder = config.stash[SETTINGS].baselines
        stored = stored_files(folder, config.rootpath)
        renamed = renamed_files(stored, config.rootpath) if self._collects else {}
        self.found = (config.rootpath, folder, stored, renamed)
        files = {*(each.test_file for each in stored), *renamed.values()}
        config.args = sorted(str(file) for file in files if file.exists())
        return None if self._collects and config.args else True


def open_project(pytest_args: Sequence[str], *, collects: bool) -> Project:
    chooser, inventory, output = _Chooser(collects), Inventory(), io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        contextlib.suppress(SystemExit),  # from a conftest file; its status must not become ours
    ):
        pytest.main(["--collect-only", "-q", *pytest_args], plugins=[chooser, inventory])
    collected = inventory.collected()
    if chooser.found is None or collected is None:
        what = "finish collecting the tests" if chooser.found else "start"
        log = output.getvalue().strip().splitlines()[-_LOG_LINES:]
        raise RecbenchError("\n".join([f"pytest did not {what}, so nothing was changed.", *log]))
    return Project(*chooser.found, collected)
