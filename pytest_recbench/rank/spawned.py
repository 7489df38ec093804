"""A spawned rank: a new pytest with the user's arguments, which collects one file."""

from __future__ import annotations

import faulthandler
import json
import os
import sys
from typing import Any, NoReturn

import pytest

from pytest_recbench.against.isolation import Trees, isolate
from pytest_recbench.hooks.marker import name_in_file
from pytest_recbench.launch import linux
from pytest_recbench.launch.keeper import RankFiles
from pytest_recbench.launch.link import Link
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.plain import from_plain
from pytest_recbench.rank.second_pytest import SecondPytest


def main(handover_descriptor: int) -> NoReturn:
    with os.fdopen(handover_descriptor) as file:
        handover = json.load(file)
    for descriptor in (*handover["files"], *handover["terminal"]):
        os.set_inheritable(descriptor, False)
    rank = _SpawnedRank(handover)
    faulthandler.register(linux.STACK_SIGNAL, rank.files.stack)
    if trees := handover["order"]["errand"]["trees"]:
        isolate(Trees.load(trees))
    sys.argv[:] = handover["argv"]
    pytest.main(handover["args"], plugins=[*handover["plugins"], rank])
    sys.stdout.flush()
    os._exit(1)


class _SpawnedRank(SecondPytest):
    def __init__(self, handover: dict[str, Any]) -> None:
        super().__init__([handover["file"]], handover["random_seed"])
        self.files = RankFiles(*handover["files"])
        self._handover = handover
        self._order = from_plain(RankOrder, handover["order"])
        self._link = Link(handover["link"])
        self._item: pytest.Item | None = None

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
