"""How a rank agrees with the others, apart from the user's process group."""

from __future__ import annotations

import datetime
import os
from functools import cached_property
from typing import Any

import torch.distributed as dist

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launch.link import CLOSED, Link, Message
from pytest_recbench.launch.referee import PEER_GONE
from pytest_recbench.system import System

# The launch's own timeout ends a hang, with every rank's stack. The backend's must not come first.
BACKEND_TIMEOUT = datetime.timedelta(days=1)


class Peers:
    def __init__(self, link: Link, rank: int, world_size: int) -> None:
        self.rank = rank
        self.world_size = world_size
        self.store: dist.Store | None = None
        self._link = link
        self._pid = System.getpid()

    def send(self, kind: str, **fields: Any) -> None:
        if System.getpid() != self._pid:
            os._exit(0)  # a fork of the user's has run past the end of the test
        self._link.send(kind, **fields)
        self._link.flush()

    def ask(self, kind: str, **fields: Any) -> Message:
        self.send(kind, **fields)
        answer = self._link.receive()
        if answer is None or answer["kind"] == CLOSED:
            os._exit(1)
        return answer

    def agree(self, topic: str, value: Any = None) -> list[Any]:
        """Every rank's value, in rank order. Ranks that come with different topics fail."""
        answer = self.ask("agree", topic=topic, value=value)
        if answer["kind"] != "agreed":
            raise RecbenchError(f"stopped at {topic}: {PEER_GONE}")
        return list(answer["values"])

    def line_up(self) -> None:
        """A barrier that lets all ranks go at the same moment, which `agree` does not."""
        if self.world_size > 1:
            self._group.barrier().wait()

    def announce(self, activity: str) -> None:
        self.send("activity", text=activity)

    @cached_property
    def _group(self) -> Any:
        assert self.store is not None
        store = dist.PrefixStore("recbench", self.store)
        return dist.ProcessGroupGloo(store, self.rank, self.world_size, BACKEND_TIMEOUT)
