"""The decisions of one launch, apart from processes and clocks.

The referee hears the ranks' messages, answers their agreements, and says when the launch is over
and which rank went wrong first.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_recbench.launch.link import Message

_PHASES = ("start", "setup", "call", "teardown", "done")
_START_SECONDS = 300.0  # a spawned rank imports and collects before the test's own time starts
_GRACE_SECONDS = 3.0  # for the peers of a rank that went wrong, to report and tear down
_TEARDOWN_SECONDS = 30.0  # instead, once no rank is left in the test's body
_PEEK_SECONDS = 2.0
_IDLE_CPU_SECONDS = 0.1

_COLLECTIVE_FRAME = re.compile(
    r"distributed_c10d\.py|torchrec/distributed/|torch/(autograd|nn/parallel)/"
)

TURN = "its turn"  # the topic of an agreement that is answered by `grant`
PEER_GONE = "another rank has left the test"
_CONSEQUENCE = re.compile(
    # Only the backends' wordings: a connection error of the user's own is a cause.
    rf"{PEER_GONE}|Connection closed by (remote )?peer|Read error \[|writev \[|Socket closed"
    r"|Pair is not connected|connectFullMesh|ncclRemoteError|remote process exited"
    r"|gloo/transport.*(Connection reset|Connection refused|Broken pipe)"
)


def is_consequence(error: str) -> bool:
    """Whether this is what a rank sees when a peer has gone."""
    return bool(_CONSEQUENCE.search(error))


@dataclass(frozen=True)
class Trouble:
    kind: Literal["failed", "crashed", "timeout", "mismatch", "skipped", "xfailed", "exit"]
    when: str
    text: str
    rank: int | None = None
    report: dict[str, Any] | None = None  # the rank's own, as pytest serializes it
    is_consequence: bool = False  # of another rank's leaving

    @property
    def precedence(self) -> int:
        if self.is_consequence:
            return 3
        return {"exit": 0, "skipped": 2, "xfailed": 2}.get(self.kind, 1)


@dataclass
class RankState:
    phase: str = "start"
    activity: str = ""
    topic: str | None = None  # of the agreement that it waits in
    value: Any = None
    is_gone: bool = False
    idle_at: float | None = None  # its CPU seconds when it was last seen inside a collective
    is_stuck: bool = False

    def describe(self) -> str:
        if self.topic is not None:
            return f"waits for the others at {self.topic}"
        if self.phase == "done":
            return "has finished the test"
        if self.is_stuck:
            return "waits in a collective"
        return f"is {self.doing}"

    @property
    def doing(self) -> str:
        doing = {"start": "starting", "call": "in the test's body", "done": "finishing"}
        return self.activity or doing.get(self.phase, f"in {self.phase}")


@dataclass
class Referee:
    world_size: int
    timeout: float
    now: float
    command: Callable[[Message], None]  # goes to every keeper
    ranks: list[RankState] = field(init=False)
    troubles: list[Trouble] = field(default_factory=list)
    debuggers: list[int] = field(default_factory=list)  # the first has the terminal
    was_debugged: bool = False
    is_over: bool = False

    def __post_init__(self) -> None:
        self.ranks = [RankState() for _ in range(self.world_size)]
        self._deadline = self.now + max(self.timeout, _START_SECONDS)
        self._trouble_at: float | None = None
        self._peek_at: float | None = None
        self._held_at = self.now

    @property
    def asks_for_turn(self) -> Any:
        """What the ranks ask, if all are waiting for the other side."""
        return self.ranks[0].value if all(rank.topic == TURN for rank in self.ranks) else None

    def grant(self, answer: object) -> None:
        self._deadline += self.now - self._held_at  # the other side's time is not this test's
        self._tell(list(range(self.world_size)), {"kind": "agreed", "values": [answer]})
        for rank in self.ranks:
            rank.topic = rank.value = None

    @property
    def culprit(self) -> Trouble | None:
        """A failure outranks a skip, and both outrank the broken connections that they cause."""
        return min(self.troubles, key=lambda trouble: trouble.precedence, default=None)

    @property
    def wants_stacks(self) -> bool:
        culprit = self.culprit
        return culprit is not None and (
            culprit.kind == "timeout" or any(rank.is_stuck for rank in self.ranks)
        )

    def hear(self, message: Message) -> None:
        number, kind = message["rank"], message["kind"]
        rank = self.ranks[number]
        if kind == "phase":
            rank.phase, rank.activity = message["phase"], ""
            if rank.phase == "setup" and all(other.phase != "start" for other in self.ranks):
                self._deadline = self.now + self.timeout
        elif kind == "activity":
            rank.activity = message["text"]
        elif kind == "trouble":
            outcome, text = message["outcome"], message["text"]
            follows = outcome == "failed" and is_consequence(text)
            self._add(Trouble(outcome, message["when"], text, number, message["report"], follows))
        elif kind == "agree":
            rank.topic, rank.value = message["topic"], message["value"]
        elif kind == "exited":
            self._on_exit(number, message["code"])
        elif kind == "peeked":
            self._on_peek(rank, message["stack"], message["cpu_seconds"])
        elif kind == "debugger" and number not in self.debuggers:
            self.was_debugged = True
            self.debuggers.append(number)
        if kind == "debugger" and self.debuggers[0] == number:
            self._tell([number], {"kind": "terminal"})
        elif kind == "debugged" or rank.is_gone or rank.phase == "done":
            self._free_terminal(number)
        self._settle_agreement()
        self.is_over |= all(other.phase == "done" or other.is_gone for other in self.ranks)

    def advance(self, now: float) -> None:
        self.now = now
        if self.debuggers or self.is_over or self.asks_for_turn:
            return
        if self._trouble_at is not None:
            in_body = any(
                not rank.is_gone and _before(rank.phase, "teardown") for rank in self.ranks
            )
            # A rank that waits for a living peer in its teardown may wait for ever.
            patience = _GRACE_SECONDS if in_body else _TEARDOWN_SECONDS
            self.is_over = now >= min(self._trouble_at + patience, self._deadline)
        elif now >= self._deadline:
            starting = any(rank.phase == "start" for rank in self.ranks)
            seconds = max(self.timeout, _START_SECONDS) if starting else self.timeout
            text = f"Timeout: the launch did not finish within {seconds:g} s.\n{self.describe()}"
            self._add(Trouble("timeout", "call", text))
            self.is_over = True
        elif self._peek_at is not None and now >= self._peek_at:
            self._peek_at = now + _PEEK_SECONDS
            self.command({"kind": "peek"})

    def describe(self) -> str:
        return "\n".join(f"  rank {n} {rank.describe()}" for n, rank in enumerate(self.ranks))

    def _add(self, trouble: Trouble) -> None:
        self.troubles.append(trouble)
        if self._trouble_at is None:
            self._trouble_at = self.now

    def _tell(self, ranks: list[int], message: Message) -> None:
        self.command({"kind": "tell", "ranks": ranks, "message": message})

    def _on_exit(self, number: int, code: int) -> None:
        rank = self.ranks[number]
        rank.is_gone, rank.topic = True, None
        if rank.phase == "done":
            return
        how = f"exited with status {code}"
        if code < 0:
            name = next((known.name for known in signal.Signals if known == -code), str(-code))
            how = f"was killed by signal {name} ({signal.strsignal(-code)})"
            how += ", which the kernel sends when memory runs out," * (-code == signal.SIGKILL)
        where = {"start": "while starting", "call": "in the test's body"}
        text = f"rank {number} {how} {where.get(rank.phase, f'in {rank.phase}')}"
        self._add(Trouble("crashed", "call", text, number))

    def _on_peek(self, rank: RankState, stack: str, cpu_seconds: float) -> None:
        tops = re.findall(r"most recent call first\):\n(.*)", stack)
        blocked = self._peek_at is not None and any(map(_COLLECTIVE_FRAME.search, tops))
        was_idle_at, rank.idle_at = rank.idle_at, cpu_seconds if blocked else None
        rank.is_stuck = (
            blocked and was_idle_at is not None and cpu_seconds - was_idle_at < _IDLE_CPU_SECONDS
        )

    def _free_terminal(self, number: int) -> None:
        if number not in self.debuggers:
            return
        had_terminal = self.debuggers[0] == number
        self.debuggers.remove(number)
        if had_terminal and self.debuggers:
            self._tell(self.debuggers[:1], {"kind": "terminal"})
        self._deadline = self.now + self.timeout
        self._trouble_at = self.now if self.troubles else None

    def _settle_agreement(self) -> None:
        waiting = {n: rank for n, rank in enumerate(self.ranks) if rank.topic is not None}
        if not waiting:
            return
        others = [rank for rank in self.ranks if rank.topic is None]
        phase = next(iter(waiting.values())).phase
        hopeless = (
            len({rank.topic for rank in waiting.values()}) > 1
            or any(rank.is_gone or _before(phase, rank.phase) for rank in others)
            or (others and all(rank.is_stuck for rank in others))
        )
        if hopeless:
            if not self.troubles:
                text = "The ranks disagree: all must take the same measurements, in the same order."
                self._add(Trouble("mismatch", "call", f"{text}\n{self.describe()}"))
                self.is_over |= any(rank.is_stuck for rank in others)
            self._tell(list(waiting), {"kind": "abandon"})
        elif not others:
            for rank in self.ranks:
                rank.idle_at, rank.is_stuck = None, False
            if self.asks_for_turn:
                self._held_at, self._peek_at = self.now, None
                return
            values = [rank.value for rank in self.ranks]
            self._tell(list(waiting), {"kind": "agreed", "values": values})
        else:
            self._peek_at = self._peek_at or self.now + _PEEK_SECONDS
            return
        self._peek_at = None
        for rank in waiting.values():
            rank.topic = rank.value = None


def _before(phase: str, other: str) -> bool:
    return _PHASES.index(phase) < _PHASES.index(other)
