"""The processes that can start ranks: this machine's keeper, or those of a torchrun job."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Protocol

from pytest_recbench.launch import forking
from pytest_recbench.launch.keeper import BecomeRank, start_keeper
from pytest_recbench.launch.leases import lease
from pytest_recbench.launch.link import Link
from pytest_recbench.launch.machine import Machine
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.launch.placement import Placement, Seat, Site

_EXIT_SECONDS = 15.0


class Post(NamedTuple):
    """Where a rank runs."""

    node: int
    folder: Path  # for temporary files, on that node


class Crew(Protocol):
    @property
    def fork_obstacle(self) -> str | None: ...

    def sites(self, world_size: int) -> list[Site]: ...

    def posts(self, world_size: int) -> list[Post]: ...

    def store(self, launch: int) -> str: ...

    def seats(
        self, placement: Placement, on_wait: Callable[[], None]
    ) -> contextlib.AbstractContextManager[list[Seat]]: ...

    def start(self, orders: Sequence[RankOrder]) -> list[Link]:
        """Start the ranks, and return the links on which their keepers speak."""


class LocalCrew:
    def __init__(
        self, become_rank: BecomeRank, machine: Callable[[], Machine], folder: Callable[[], Path]
    ) -> None:
        self._become_rank = become_rank
        self._pid, self._link = start_keeper(become_rank)
        self._obstacle = forking.obstacle()
        self.machine = machine
        self.folder = folder

    @property
    def link(self) -> Link:
        self._replace_dead_keeper()
        return self._link

    @property
    def fork_obstacle(self) -> str | None:
        self._replace_dead_keeper()
        return self._obstacle

    def sites(self, world_size: int) -> list[Site]:
        return [Site(self.machine(), tuple(range(world_size)))]

    def posts(self, world_size: int) -> list[Post]:
        return [Post(0, self.folder())] * world_size

    def store(self, launch: int) -> str:
        return str(self.folder() / str(launch) / "store")  # a file, so that no port can clash

    @contextlib.contextmanager
    def seats(self, placement: Placement, on_wait: Callable[[], None]) -> Iterator[list[Seat]]:
        with lease(self.machine(), placement.demand(placement.sites[0]), on_wait) as seats:
            yield seats

    def start(self, orders: Sequence[RankOrder]) -> list[Link]:
        link = self.link
        link.send("start", orders=[asdict(order) for order in orders])
        return [link]

    def close(self) -> None:
        self._link.send("quit")
        while self._link.is_open and self._link.receive(_EXIT_SECONDS):
            pass
        self._link.close()
        # ChildProcessError: a test has reaped it, and its id may be another process's by now.
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def _replace_dead_keeper(self) -> None:
        self._link.receive(0)
        if not self._link.is_open:
            self.close()
            self._pid, self._link = start_keeper(self._become_rank)
            self._obstacle = "the clean process that ranks fork from was killed"
