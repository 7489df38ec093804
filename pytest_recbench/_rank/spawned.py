"""A spawned rank: a new pytest with the user's arguments, which collects one file."""

from __future__ import annotations

import faulthandler
import os
import sys
from dataclasses import dataclass
from typing import NoReturn

import pytest

from pytest_recbench._core import linux
from pytest_recbench._core.markers import name_in_file
from pytest_recbench._core.pytest_internals import uncaptured_descriptors
from pytest_recbench._ipc.connection import Connection
from pytest_recbench._ipc.rank_config import RankConfig
from pytest_recbench._launch.fork_server import RankFiles
from pytest_recbench._rank.child_pytest import ChildPytest, Handover, read_handover


@dataclass(frozen=True)
class RankHandover(Handover):
    rank_config: RankConfig
    test: str
    rank_files: RankFiles
    terminal: list[int]  # descriptors for stdin, stdout and stderr
    xdist_worker: dict[str, str] | None


def main(descriptor: int) -> NoReturn:
    handover = read_handover(RankHandover, descriptor)
    for inherited in (*handover.rank_files, *handover.terminal):
        os.set_inheritable(inherited, False)
    faulthandler.register(linux.STACK_SIGNAL, handover.rank_files.stack)
    _SpawnedRank(handover).run()


class _SpawnedRank(ChildPytest):
    _handover: RankHandover

    def __init__(self, handover: RankHandover) -> None:
        super().__init__(handover)
        self._rank_config = handover.rank_config
        self._connection = Connection(handover.connection)
        self._item: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        from pytest_recbench._rank.process import use_temp_folder

        use_temp_folder(session.config, self._rank_config)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if name_in_file(item) == self._handover.test:
            self._item = item

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from pytest_recbench._rank.protocol import run_rank

        if self._item is None:
            print(
                f"recbench: a fresh pytest did not collect {self._handover.test}. A spawned "
                "rank finds its test by id, so the id must be the same in every process.",
                file=sys.stderr,
            )
            return True
        if self._handover.xdist_worker:
            session.config.workerinput = self._handover.xdist_worker  # type: ignore[attr-defined]
        sys.stdout.flush()
        for descriptor, saved in list(enumerate(uncaptured_descriptors(session.config)))[1:]:
            for target in {descriptor, saved}:
                os.dup2(self._handover.terminal[descriptor], target, target == descriptor)
            os.ftruncate(self._handover.rank_files[descriptor - 1], 0)
        run_rank(self._item, self._rank_config, self._connection, self._handover.rank_files)
