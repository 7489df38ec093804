"""One launch, from the lease to the last rank's death."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from pytest_recbench.launch.crew import Crew
from pytest_recbench.launch.link import Link, wait
from pytest_recbench.launch.order import Errand, RankOrder
from pytest_recbench.launch.placement import Placement, Seat
from pytest_recbench.launch.team import Launch, Team
from pytest_recbench.launch.umpire import BASE, OURS, Umpire

_TICK_SECONDS = 0.25

Progress = Callable[[str], None]


class Rival(NamedTuple):
    """The same test in the base, whose ranks take turns with ours."""

    keeper: Link
    test: int
    trees: str | None


@dataclass(frozen=True)
class Request:
    test: int
    placement: Placement
    start: str
    timeout: float
    errand: Errand = field(default_factory=Errand)
    rival: Rival | None = None


class Launcher:
    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._numbers = itertools.count()
        self._starters = itertools.cycle((OURS, BASE))
        given = os.environ.get("PYTHONHASHSEED", "")
        self._hash_seed = given if given.isdigit() else "0"

    def choose_start(
        self, wanted: str, device: str, obstacle: str | None
    ) -> tuple[str, str | None]:
        """The way to start ranks, and a note where that is not what the user would expect."""
        obstacle = self.crew.fork_obstacle or obstacle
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

        with self.crew.seats(request.placement, on_wait) as seats, contextlib.ExitStack() as live:
            orders = self._orders(request, seats)
            teams = [Team(orders, self.crew.start(orders), request.timeout)]
            live.callback(teams[OURS].stop)
            if rival := request.rival:
                errand = replace(request.errand, trees=rival.trees, is_base=True)
                orders = self._orders(replace(request, test=rival.test, errand=errand), seats)
                rival.keeper.send("start", orders=[asdict(order) for order in orders])
                teams.append(Team(orders, [rival.keeper], request.timeout))
                live.callback(teams[BASE].stop)
                teams[OURS].launch.base = teams[BASE].launch
            _watch(teams, Umpire(next(self._starters)), progress)
        return teams[OURS].launch

    def _orders(self, request: Request, seats: list[Seat]) -> list[RankOrder]:
        number, profile = next(self._numbers), request.placement.profile
        posts = self.crew.posts(len(seats))
        has_own_cpus = bool(seats[0].cpus) and not profile.oversubscribed
        errand = replace(request.errand, is_paired=bool(request.rival), has_own_cpus=has_own_cpus)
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
                    errand=errand,
                )
            )
        return orders


def _watch(teams: Sequence[Team], umpire: Umpire, progress: Progress) -> None:
    live = dict(enumerate(teams))
    while live and not teams[OURS].launch.culprit:
        wait([link for team in live.values() for link in team.links], _TICK_SECONDS)
        for team in live.values():
            team.listen()
            if team.referee.is_over:
                team.stop()  # at once: the other side is about to time its steps
        live = {side: team for side, team in live.items() if not team.is_stopped}
        asks = {side: team.referee.asks_for_turn for side, team in live.items()}
        if asks and all(asks.values()):
            for side, answer in umpire.decide(asks).items():
                live[side].referee.grant(answer)
        busy = [side for side, team in live.items() if not team.referee.asks_for_turn]
        if busy and not teams[OURS].referee.debuggers:
            progress("the base is " * (busy[0] == BASE) + live[busy[0]].referee.ranks[0].doing)
