"""One launch, from the lease to the last rank's death."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_recbench.clock import Clock
from pytest_recbench.launch.crew import Crew
from pytest_recbench.launch.link import CLOSED, Link, Message, wait
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.launch.placement import Placement, Seat
from pytest_recbench.launch.referee import Referee, Trouble
from pytest_recbench.results import Measurement

_TICK_SECONDS = 0.25
_STOP_SECONDS = 15.0

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    test: int
    placement: Placement
    start: str
    timeout: float
    min_steps: int


@dataclass
class Launch:
    """All that came back from one set of ranks."""

    culprit: Trouble | None = None
    troubles: list[Trouble] = field(default_factory=list)
    states: str = ""
    was_debugged: bool = False
    measurements: list[Measurement] = field(default_factory=list)
    sections: list[tuple[int, str, str, str]] = field(default_factory=list)  # rank, when, key, text
    stacks: dict[int, str] = field(default_factory=dict)
    warnings: list[dict[str, Any]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)


class Launcher:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._numbers = itertools.count()
        given = os.environ.get("PYTHONHASHSEED", "")
        self._hash_seed = given if given.isdigit() else "0"

    def choose_start(self, wanted: str, device: str) -> tuple[str, str | None]:
        """The way to start ranks, and a note where that is not what the user would expect."""
        obstacle = self.crew.fork_obstacle
        if wanted == "spawn" or (wanted == "auto" and device == "cuda"):
            return "spawn", None
        if obstacle is None:
            return "fork", None
        if wanted == "fork":
            return "fork", f"Ranks were forked as asked, which is unsafe: {obstacle}."
        return "spawn", f"Ranks were spawned, which is slower than forking them: {obstacle}."

    def launch(self, request: Request, progress: Progress) -> Launch:
        def on_wait() -> None:
            progress("waiting for a lease on cores or GPUs that another benchmark holds")

        with self.crew.seats(request.placement, on_wait) as seats:
            orders = self._orders(request, seats)
            links = self.crew.start(orders)
            launch = Launch()
            referee = Referee(
                len(orders), request.timeout, Clock.monotonic(), lambda m: _broadcast(links, m)
            )
            try:
                _watch(links, referee, launch, progress)
            finally:
                _stop(links, referee, launch)
                _tidy(orders)
        launch.culprit, launch.troubles = referee.culprit, referee.troubles
        launch.states, launch.was_debugged = referee.describe(), referee.was_debugged
        return launch

    def _orders(self, request: Request, seats: list[Seat]) -> list[RankOrder]:
        number, profile = next(self._numbers), request.placement.profile
        posts = self.crew.posts(len(seats))
        orders = []
        for rank, (seat, post) in enumerate(zip(seats, posts, strict=True)):
            local = [other for other in range(len(posts)) if posts[other].node == post.node]
            gpus = list(dict.fromkeys(filter(None, (seats[other].gpu for other in local))))
            orders.append(
                RankOrder(
                    test=request.test,
                    start=request.start,
                    hash_seed=self._hash_seed,
                    rank=rank,
                    world_size=len(seats),
                    local_rank=local.index(rank),
                    local_world_size=len(local),
                    node=post.node,
                    device=profile.device,
                    backend=profile.backend,
                    visible_gpus=gpus,
                    gpu_index=gpus.index(seat.gpu) if seat.gpu else 0,
                    threads=profile.threads,
                    cpus=seat.cpus,
                    store=self.crew.store(number),
                    temp_path=str(post.folder / str(number) / f"rank{rank}"),
                    shared_path=str(posts[local[0]].folder / str(number) / "shared"),
                    min_steps=request.min_steps,
                )
            )
        return orders


def _broadcast(links: list[Link], message: Message) -> None:
    for link in links:
        link.forward(message)


def _watch(links: list[Link], referee: Referee, launch: Launch, progress: Progress) -> None:
    while not referee.is_over:
        wait(links, _TICK_SECONDS)
        referee.now = Clock.monotonic()
        for link in links:
            for message in link.drain():
                if message["kind"] in (CLOSED, "lost"):
                    text = "the process that supervises a rank was killed, or lost its connection"
                    referee.troubles.append(Trouble("crashed", "call", text))
                    return
                _collect(message, launch)
                referee.hear(message)
        referee.advance(Clock.monotonic())
        if not referee.debuggers:
            progress(referee.ranks[0].doing)


def _collect(message: Message, launch: Launch) -> None:
    if message["kind"] == "output":
        launch.sections += [(message["rank"], *section) for section in message["sections"]]
        launch.properties += [new for new in message["properties"] if new not in launch.properties]
    elif message["kind"] == "warning" and message["warning"] not in launch.warnings:
        launch.warnings.append(message["warning"])
    elif message["kind"] == "measurements":
        launch.measurements = [Measurement.from_plain(data) for data in message["measurements"]]


def _stop(links: list[Link], referee: Referee, launch: Launch) -> None:
    _broadcast(links, {"kind": "stop", "stacks": referee.wants_stacks})
    for link in links:
        message = link.receive(_STOP_SECONDS)
        while message and message["kind"] not in ("stopped", CLOSED):
            _collect(message, launch)
            message = link.receive(_STOP_SECONDS)
        if message is None:
            link.close()  # its late answer must not be taken for the next launch's
        for leftover in (message or {}).get("leftovers", ()):
            rank = leftover["rank"]
            launch.sections += [(rank, "call", key, leftover[key]) for key in ("stdout", "stderr")]
            if leftover["stack"]:
                launch.stacks[rank] = leftover["stack"]


def _tidy(orders: list[RankOrder]) -> None:
    """Remove what is ours. Files that the test made stay for as long as pytest keeps its own."""
    folder = Path(orders[0].shared_path).parent
    (folder / "store").unlink(missing_ok=True)
    for path in (*(order.temp_path for order in orders), orders[0].shared_path, str(folder)):
        with contextlib.suppress(OSError):
            Path(path).rmdir()
