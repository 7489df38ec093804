"""The plugin inside the base's pytest."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

import pytest

from pytest_recbench.hooks.marker import name_in_file, spec_of
from pytest_recbench.launch import forking
from pytest_recbench.launch.keeper import fork_keeper
from pytest_recbench.launch.link import Link
from pytest_recbench.rank.second_pytest import SecondPytest


class BaseCollector(SecondPytest):
    def __init__(self, handover: dict[str, Any], link: Link) -> None:
        super().__init__(handover["files"], handover["random_seed"])
        self._link = link
        self._environment = dict(os.environ)
        self._items: list[pytest.Item] = []
        self._errors: dict[str, str] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_exception_interact(
        self, node: pytest.Collector, report: pytest.CollectReport
    ) -> None:
        self._errors[str(node.path)] = report.longreprtext

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        from pytest_recbench.rank.entry import RankEntry, preload

        specs = {item: spec for item in self._items if (spec := spec_of(item)) and spec.timed}
        preload(specs)
        entry = RankEntry(session.config, list(specs), self._environment)
        keeper = fork_keeper(entry, self._link)
        tests = [
            {
                "file": str(item.path),
                "name": name_in_file(item),
                "needs": {key: getattr(spec, key) for key in ("world_size", "device", "threads")},
            }
            for item, spec in specs.items()
        ]
        self._link.send(
            "ready",
            tests=tests,
            errors=self._errors,
            fork_obstacle=forking.obstacle(),
            prefix=sys.prefix,
        )
        self._link.flush()
        self._link.close()
        os.waitpid(keeper, 0)
        os._exit(0)
