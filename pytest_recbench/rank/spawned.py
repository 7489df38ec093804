"""A spawned rank: a new pytest with the user's arguments, which collects one file."""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from pytest_recbench.hooks.marker import name_in_file
from pytest_recbench.launch import linux
from pytest_recbench.launch.keeper import RankFiles
from pytest_recbench.launch.link import Link
from pytest_recbench.launch.order import RankOrder

# Options that would start workers, narrow the selection, or overwrite the real run's files.
_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    "pyargs": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "debug": None,
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "benchmark_json": None,
    "log_file_mode": "a",
    "cov_append": True,
}


def main(handover_descriptor: int) -> NoReturn:
    with os.fdopen(handover_descriptor) as file:
        handover = json.load(file)
    for descriptor in (*handover["files"], *handover["terminal"]):
        os.set_inheritable(descriptor, False)
    rank = _SpawnedRank(handover)
    faulthandler.register(linux.STACK_SIGNAL, rank.files.stack)
    sys.argv[:] = handover["argv"]
    pytest.main(handover["args"], plugins=[*handover["plugins"], rank])
    sys.stdout.flush()
    os._exit(1)


class _SpawnedRank:
    __name__ = "recbench-spawned-rank"  # the name under which plugin.py looks for it

    def __init__(self, handover: dict[str, Any]) -> None:
        self.files = RankFiles(*handover["files"])
        self._handover = handover
        self._order = RankOrder(**handover["order"])
        self._link = Link(handover["link"])
        self._item: pytest.Item | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, Any, Any]:
        # pytest-cov starts this early, and would erase the data of the real run.
        early_config.known_args_namespace.cov_append = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        for name, value in {**_OVERRIDES, "randomly_seed": self._handover["random_seed"]}.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if not hasattr(config.option, "log_file_mode"):  # pytest 8.0 cannot append
            config.option.log_file = os.devnull
        config.option.basetemp = None
        config.args = [self._handover["file"]]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        from pytest_recbench.rank.process import use_temp_folder

        use_temp_folder(session.config, self._order)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if name_in_file(item) == self._handover["test"]:
            self._item = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from pytest_recbench.rank.process import global_captures
        from pytest_recbench.rank.protocol import run_rank

        if self._item is None:
            print(
                f"recbench: a fresh pytest did not collect {self._handover['test']}. A spawned "
                "rank finds its test by id, so the id must be the same in every process.",
                file=sys.stderr,
            )
            return True
        if self._handover["worker"]:
            session.config.workerinput = self._handover["worker"]  # type: ignore[attr-defined]
        sys.stdout.flush()
        for descriptor, capture in list(enumerate(global_captures(session.config)))[1:]:
            for target in {descriptor, getattr(capture, "targetfd_save", descriptor)}:
                os.dup2(self._handover["terminal"][descriptor], target, target == descriptor)
            os.ftruncate(self.files[descriptor - 1], 0)
        run_rank(self._item, self._order, self._link, self.files)
