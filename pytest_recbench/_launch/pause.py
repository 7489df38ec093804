"""Stops the ranks that wait for their turn, so that their threads and children take no time."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Collection

from pytest_recbench._core import linux
from pytest_recbench._core.clock import Clock

# A stopped thread may hold a lock that the other side needs, so a long pause has short breaks.
_LONGEST_SECONDS = 2.0
_BREAK_SECONDS = 0.02


class Pause:
    def __init__(self) -> None:
        self._ranks: Collection[int] = ()
        self._stopped: list[int] = []
        self._since = 0.0

    def begin(self, ranks: Collection[int]) -> None:
        """`ranks` are process ids, and each leads a process group."""
        self._ranks, self._since = ranks, Clock.monotonic()
        _signal([-pid for pid in ranks], signal.SIGSTOP)
        self._stopped = [-pid for pid in ranks]
        parents = list(ranks)
        while parents := [child for parent in parents for child in linux.children_of(parent)]:
            _signal(parents, signal.SIGSTOP)  # some have left the group
            self._stopped += parents

    def end(self) -> None:
        _signal(self._stopped[::-1], signal.SIGCONT)
        self._ranks, self._stopped = (), []

    def break_if_long(self) -> None:
        if (ranks := self._ranks) and Clock.monotonic() > self._since + _LONGEST_SECONDS:
            self.end()
            Clock.sleep(_BREAK_SECONDS)
            self.begin(ranks)


def _signal(targets: Collection[int], number: int) -> None:
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
