"""One set of ranks from start to stop, and all that comes back from it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_recbench.clock import Clock
from pytest_recbench.launch.link import CLOSED, Link, Message
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.launch.referee import Referee, Trouble
from pytest_recbench.plain import from_plain
from pytest_recbench.results import Measurement

_STOP_SECONDS = 15.0


@dataclass
class Launch:
    culprit: Trouble | None = None
    troubles: list[Trouble] = field(default_factory=list)
    states: str = ""
    was_debugged: bool = False
    measurements: list[Measurement] = field(default_factory=list)
    sections: list[tuple[int, str, str, str]] = field(default_factory=list)  # rank, when, key, text
    stacks: dict[int, str] = field(default_factory=dict)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)
    traces: list[Message] = field(default_factory=list)
    leak: str | None = None  # how a base's rank came to run the work tree's code
    base: Launch | None = None  # of the ranks that took turns with these


class Team:
    def __init__(self, orders: Sequence[RankOrder], links: list[Link], timeout: float) -> None:
        self.launch = Launch()
        self.links = links
        self.referee = Referee(len(orders), timeout, Clock.monotonic(), self._broadcast)
        self.is_stopped = False
        self._orders = orders

    def listen(self) -> None:
        referee = self.referee
        referee.now = Clock.monotonic()
        for link in self.links:
            for message in link.drain():
                if message["kind"] in (CLOSED, "lost"):
                    text = "the process that supervises a rank was killed, or lost its connection"
                    referee.troubles.append(Trouble("crashed", "call", text))
                    referee.is_over = True
                    return
                self._collect(message)
                referee.hear(message)
        referee.advance(Clock.monotonic())

    def stop(self) -> None:
        if self.is_stopped:
            return
        self.is_stopped = True
        launch, referee = self.launch, self.referee
        self._broadcast({"kind": "stop", "stacks": referee.wants_stacks})
        for link in self.links:
            self._await_stop(link)
        self._tidy()
        launch.culprit, launch.troubles = referee.culprit, referee.troubles
        launch.states, launch.was_debugged = referee.describe(), referee.was_debugged

    def _broadcast(self, message: Message) -> None:
        for link in self.links:
            link.forward(message)

    def _collect(self, message: Message) -> None:
        launch, kind = self.launch, message["kind"]
        if kind == "output":
            launch.sections += [(message["rank"], *section) for section in message["sections"]]
            launch.properties += [p for p in message["properties"] if p not in launch.properties]
        elif kind == "warning" and message["warning"] not in launch.warnings:
            launch.warnings.append(message["warning"])
        elif kind == "measurements":
            launch.measurements = [from_plain(Measurement, m) for m in message["measurements"]]
        elif kind == "trace":
            launch.traces.append(message)
        elif kind == "leak":
            launch.leak = message["text"]

    def _await_stop(self, link: Link) -> None:
        launch = self.launch
        message = link.receive(_STOP_SECONDS)
        while message and message["kind"] not in ("stopped", CLOSED):
            self._collect(message)
            message = link.receive(_STOP_SECONDS)
        if message is None:
            link.close()  # its late answer must not be taken for the next launch's
        for leftover in (message or {}).get("leftovers", ()):
            rank = leftover["rank"]
            launch.sections += [(rank, "call", key, leftover[key]) for key in ("stdout", "stderr")]
            if leftover["stack"]:
                launch.stacks[rank] = leftover["stack"]

    def _tidy(self) -> None:
        """Remove what is ours. Files that the test made stay as long as pytest keeps its own."""
        shared = Path(self._orders[0].shared_path)
        (shared.parent / "store").unlink(missing_ok=True)
        for path in (*(Path(order.temp_path) for order in self._orders), shared, shared.parent):
            with contextlib.suppress(OSError):
                path.rmdir()
