"""The keeper: the parent of all ranks.

It is forked from pytest after collection and before the first test, so a rank forked from it has
everything imported and nothing left over. It decides nothing: it starts ranks, carries their
messages, and kills them when told to, or when pytest is gone.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, NamedTuple, NoReturn

from pytest_recbench.clock import Clock
from pytest_recbench.launch import forking, linux
from pytest_recbench.launch.link import CLOSED, Link, Message, wait
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.plain import from_plain

_TICK_SECONDS = 0.5
_REAP_SECONDS = 10.0
_STACK_SECONDS = 1.0
_LEFTOVER_BYTES = 1 << 20


class RankFiles(NamedTuple):
    """Descriptors of nameless files, which outlive a rank that crashes."""

    stdout: int
    stderr: int
    stack: int


BecomeRank = Callable[[RankOrder, Link, RankFiles], NoReturn]


@dataclass
class _Child:
    rank: int
    pid: int
    link: Link
    files: list[IO[bytes]]
    is_alive: bool = True

    def leftover(self, name: str) -> str:
        descriptor = self.files[RankFiles._fields.index(name)].fileno()
        start = max(0, os.fstat(descriptor).st_size - _LEFTOVER_BYTES)
        return os.pread(descriptor, _LEFTOVER_BYTES, start).decode(errors="replace")

    def signal_group(self, number: int) -> None:
        for send in (os.killpg, os.kill):  # the second reaches one that has no group yet
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, number)


def start_keeper(become_rank: BecomeRank) -> tuple[int, Link]:
    ours, theirs = Link.pair()
    with contextlib.closing(theirs):
        return fork_keeper(become_rank, theirs, ours), ours


def fork_keeper(become_rank: BecomeRank, link: Link, other_end: Link | None = None) -> int:
    owner = os.getpid()
    if pid := forking.fork():
        return pid
    try:
        if other_end:
            other_end.close()
        _Keeper(owner, link, become_rank).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class _Keeper:
    def __init__(self, owner: int, link: Link, become_rank: BecomeRank) -> None:
        self._owner = owner
        self._link = link
        self._become_rank = become_rank
        self._children: list[_Child] = []

    def serve(self) -> None:
        os.setsid()  # outlive whatever kills pytest's process group, to clean up after it
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        linux.adopt_orphans()
        gc.freeze()  # keeps forked pages shared, and collections in the ranks quick
        try:
            while os.getppid() == self._owner and self._link.is_open:
                living = [child for child in self._children if child.is_alive]
                dying = any(not child.link.is_open for child in living)
                links = [self._link, *(child.link for child in living)]
                wait(links, 0.005 if dying else _TICK_SECONDS)
                for child in living:
                    self._attend(child)
                for command in self._link.drain():
                    if command["kind"] == "quit":
                        return
                    self._obey(command)
        finally:
            self._kill_all()

    def _attend(self, child: _Child) -> None:
        pid, status = os.waitpid(child.pid, os.WNOHANG)
        if pid:
            child.is_alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # its helpers would keep its sockets open
            wait([child.link], 0)
        for message in child.link.drain():
            if message["kind"] != CLOSED:
                self._link.forward({**message, "rank": child.rank})
        if pid:
            self._link.send("exited", rank=child.rank, code=os.waitstatus_to_exitcode(status))

    def _obey(self, command: Message) -> None:
        if command["kind"] == "start":
            for order in command["orders"]:
                self._start(from_plain(RankOrder, order))
        elif command["kind"] == "tell":
            for child in self._children:
                if child.rank in command["ranks"]:
                    child.link.forward(command["message"])
        elif command["kind"] == "peek":
            for child in self._dump_stacks():
                stack, cpu = child.leftover("stack"), linux.cpu_seconds(child.pid)
                child.files[-1].truncate(0)
                self._link.send("peeked", rank=child.rank, stack=stack, cpu_seconds=cpu)
        elif command["kind"] == "stop":
            if command["stacks"]:
                self._dump_stacks()
            self._kill_all()
            leftovers = [
                {"rank": child.rank} | {name: child.leftover(name) for name in RankFiles._fields}
                for child in self._children
            ]
            self._forget_children()
            self._link.send("stopped", leftovers=leftovers)

    def _start(self, order: RankOrder) -> None:
        ours, theirs = Link.pair()
        files: list[IO[bytes]] = [
            tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            for _ in RankFiles._fields
        ]
        keeper = os.getpid()
        pid = forking.fork()
        if pid:
            theirs.close()
            self._children.append(_Child(order.rank, pid, ours, files))
            return
        try:
            os.setsid()
            linux.die_with_parent(keeper)
            ours.close()
            self._link.close()
            self._forget_children()
            self._become_rank(order, theirs, RankFiles(*(file.fileno() for file in files)))
        except BaseException:
            files[1].write(traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)

    def _dump_stacks(self) -> list[_Child]:
        living = [child for child in self._children if child.is_alive]
        for child in living:
            os.kill(child.pid, linux.STACK_SIGNAL)
            os.kill(child.pid, signal.SIGCONT)
        deadline = Clock.monotonic() + _STACK_SECONDS
        before: list[str] = []
        while Clock.monotonic() < deadline:
            Clock.sleep(0.03)
            stacks = [child.leftover("stack") for child in living]
            if all(stacks) and stacks == before:
                break
            before = stacks
        return living

    def _kill_all(self) -> None:
        """Kill the ranks and all that they started, and wait until their memory is free."""
        ranks = set()
        for child in self._children:
            if child.is_alive:
                child.signal_group(signal.SIGKILL)
                child.is_alive = False
                ranks.add(child.pid)
        deadline = Clock.monotonic() + _REAP_SECONDS  # a process stuck in a driver cannot die
        while Clock.monotonic() < deadline:
            try:
                pid, _ = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            ranks.discard(pid)
            if not pid:
                for orphan in () if ranks else linux.children():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(orphan, signal.SIGKILL)
                Clock.sleep(0.001)

    def _forget_children(self) -> None:
        for child in self._children:
            child.link.close()
            for file in child.files:
                file.close()
        self._children = []
