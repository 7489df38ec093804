"""Several machines: the pytest workers of one torchrun job find each other, and act as one crew.

Worker 0 leads: it places, watches, judges and records. Every other worker lends its keeper.
"""

from __future__ import annotations

import contextlib
import datetime
import ipaddress
import json
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pytest_recbench.clock import Clock
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launch.crew import LocalCrew, Post
from pytest_recbench.launch.leases import lease
from pytest_recbench.launch.link import CLOSED, Link, Message, wait
from pytest_recbench.launch.machine import Machine
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.launch.placement import Demand, Placement, Seat, Site

_TICK_SECONDS = 0.25
_GREETING_SECONDS = 10.0
# A machine that vanishes without closing its connections is noticed after about a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


@dataclass(frozen=True)
class Job:
    """One worker's view of the job."""

    rank: int
    introductions: list[dict[str, Any]]  # one from each worker, in rank order
    links: dict[int, Link]  # the leader has one to each other worker; they have one to it
    store: Any  # kept, since worker 0 may host it
    store_address: str

    @property
    def size(self) -> int:
        return len(self.introductions)


def agent_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def join(
    introduction: dict[str, Any], timeout: float, connect_if: Callable[[list[Any]], bool]
) -> Job:
    """Trade introductions with all workers, and connect them if `connect_if` says so."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts_store = rank == 0 and not agent_has_store()
    patience = datetime.timedelta(seconds=timeout)
    try:
        store = dist.TCPStore(host, port, None, hosts_store, patience, False, multi_tenant=True)
        # The store outlives a restart of the workers, and a script may run pytest twice.
        prefix = f"recbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        prefix += f"/{store.add(f'{prefix}/visits/{rank}', 1)}"
        store.set(f"{prefix}/worker/{rank}", json.dumps(introduction))
        introductions = [json.loads(store.get(f"{prefix}/worker/{n}")) for n in range(size)]
        links = {}
        if connect_if(introductions):
            if rank == 0:
                links = _accept_workers(store, prefix, host, size, timeout)
            else:
                links = {0: _call_leader(store, prefix, host, rank, timeout)}
    except (dist.DistError, OSError) as error:
        raise RecbenchError(
            f"the {size} workers of this torchrun job did not all arrive within {timeout:g} s "
            f"(--recbench-timeout). Look at the others' output for an early error. {error}"
        ) from None
    return Job(rank, introductions, links, store, f"{host}:{port}/{prefix}")


def _accept_workers(
    store: Any, prefix: str, host: str, size: int, timeout: float
) -> dict[int, Link]:
    token = secrets.token_hex(16)
    links: dict[int, Link] = {}
    with _listen(host) as server:
        server.settimeout(timeout)
        store.set(f"{prefix}/leader", json.dumps([server.getsockname()[1], token]))
        while len(links) < size - 1:
            link = _link(server.accept()[0])
            try:
                greeting = link.receive(_GREETING_SECONDS)
            except ValueError:  # not JSON, so not one of ours
                greeting = None
            if isinstance(greeting, dict) and greeting.get("token") == token:
                links[greeting["rank"]] = link
            else:
                link.close()
    return dict(sorted(links.items()))


def _listen(host: str) -> socket.socket:
    with contextlib.suppress(ValueError):  # a name: others may resolve it to any of our addresses
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        if address.is_loopback:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            return socket.create_server((str(address), 0), family=family)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def _call_leader(store: Any, prefix: str, host: str, rank: int, timeout: float) -> Link:
    port, token = json.loads(store.get(f"{prefix}/leader"))
    link = _link(socket.create_connection((host, port), timeout))
    link.send("greeting", rank=rank, token=token)
    return link


def _link(connection: socket.socket) -> Link:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return Link(connection.detach())


def introduce(local: LocalCrew) -> dict[str, Any]:
    return {
        "node": int(os.environ.get("GROUP_RANK", 0)),
        "machine": asdict(local.machine()),
        "folder": str(local.folder()),
        "fork_obstacle": local.fork_obstacle,
        "hash": hash("recbench"),
    }


class JobCrew:
    """The leader's crew: one rank on each worker, whatever world size the test asks for."""

    def __init__(self, job: Job, local: LocalCrew) -> None:
        self._job = job
        self._local = local
        self._workers = [each["crew"] for each in job.introductions]

    @property
    def fork_obstacle(self) -> str | None:
        if len({worker["hash"] for worker in self._workers}) > 1:
            return "the workers' hash seeds differ (set PYTHONHASHSEED=0 for torchrun)"
        obstacles = [self._local.fork_obstacle, *(each["fork_obstacle"] for each in self._workers)]
        return next(filter(None, obstacles), None)

    def sites(self, world_size: int) -> list[Site]:
        ranks: dict[Machine, list[int]] = {}
        for rank, worker in enumerate(self._workers):
            ranks.setdefault(Machine.from_plain(worker["machine"]), []).append(rank)
        return [Site(machine, tuple(own)) for machine, own in ranks.items()]

    def posts(self, world_size: int) -> list[Post]:
        return [Post(worker["node"], Path(worker["folder"])) for worker in self._workers]

    def store(self, launch: int) -> str:
        return f"{self._job.store_address}/launch/{launch}"

    @contextlib.contextmanager
    def seats(self, placement: Placement, on_wait: Callable[[], None]) -> Iterator[list[Seat]]:
        seats: dict[int, Seat] = {}
        with contextlib.ExitStack() as held:
            # One worker leases for all the ranks of its machine. Every job takes the machines in
            # the same order, so two jobs cannot each hold what the other waits for.
            for site in sorted(placement.sites, key=lambda site: site.machine.host):
                demand, holder = placement.demand(site), site.ranks[0]
                if holder == 0:
                    leased = held.enter_context(lease(site.machine, demand, on_wait))
                else:
                    link = self._job.links[holder]
                    link.send("lease", demand=demand)
                    held.callback(link.send, "release")
                    leased = _await_seats(link, holder, on_wait)
                seats |= zip(site.ranks, leased, strict=True)
            yield [seats[rank] for rank in sorted(seats)]

    def start(self, orders: Sequence[RankOrder]) -> list[Link]:
        for rank, link in self._job.links.items():
            link.send("start", orders=[asdict(orders[rank])])
        return [*self._local.start(orders[:1]), *self._job.links.values()]


def _await_seats(link: Link, holder: int, on_wait: Callable[[], None]) -> list[Seat]:
    while (answer := link.receive(_TICK_SECONDS)) is None:
        on_wait()
    if answer["kind"] != "seats":
        raise RecbenchError(f"worker {holder} of the job: {answer.get('text', 'it has left')}")
    return [Seat(*seat) for seat in answer["seats"]]


def serve_leader(leader: Link, local: LocalCrew) -> Message:
    """Lend this worker's keeper to the leader, until the test is over. Returns the last message."""
    keeper = local.link
    has_ranks = False
    with contextlib.ExitStack() as held:
        try:
            while True:
                wait([leader, keeper], None)
                for message in keeper.drain():
                    has_ranks &= message["kind"] not in ("stopped", CLOSED)
                    leader.forward({"kind": "lost"} if message["kind"] == CLOSED else message)
                for message in leader.drain():
                    kind = message["kind"]
                    if kind in ("conclusion", CLOSED):
                        return message
                    if kind == "lease":
                        _lease_for(leader, local, Demand(*message["demand"]), held)
                    elif kind == "release":
                        held.close()
                    elif keeper.is_open:
                        has_ranks |= kind == "start"
                        keeper.forward(message)
                    elif kind == "stop":
                        leader.send("stopped", leftovers=[])
        finally:
            if has_ranks:
                _stop_alone(keeper)


def _lease_for(leader: Link, local: LocalCrew, demand: Demand, held: contextlib.ExitStack) -> None:
    def on_wait() -> None:
        wait([leader], 0)
        if leader.inbox:
            raise RecbenchError("the leader stopped waiting for a lease")

    try:
        leader.send("seats", seats=held.enter_context(lease(local.machine(), demand, on_wait)))
    except RecbenchError as error:
        leader.send("refusal", text=str(error))


def _stop_alone(keeper: Link) -> None:
    keeper.send("stop", stacks=False)
    deadline = Clock.monotonic() + _GREETING_SECONDS
    while Clock.monotonic() < deadline:
        message = keeper.receive(_TICK_SECONDS)
        if message and message["kind"] in ("stopped", CLOSED):
            return
