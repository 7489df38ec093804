"""How the machine behaves while steps are timed: its speed at fixed work, and others' load on it.

Neither uses torch, or an upgrade that slows torch would pass for a slow machine.
"""

from __future__ import annotations

import contextlib
import mmap
import statistics
from collections.abc import Iterator, Sequence

from pytest_recbench._core import linux
from pytest_recbench._core.clock import Clock
from pytest_recbench._core.metrics import MB
from pytest_recbench._core.unpatched import Unpatched

_LOOP_ROUNDS = 8_000
_COPY_BYTES = 16 * MB
_COPIES = 4
_LEAST_WATCHED_SECONDS = 0.2  # the kernel reports idle time in hundredths of a second


class MachineProbe:
    def __init__(self, own_cpus: Sequence[int], gauges_speed: bool) -> None:
        self._gauges_speed = gauges_speed
        self._cpus = own_cpus
        self._loop_ns: list[int] = []
        self._watched = 0.0
        self._explained = 0.0
        self._waits: list[float] = []  # seconds in each block
        self._steps = 0

    @contextlib.contextmanager
    def around_block(self, steps: int) -> Iterator[None]:
        waited = self._waited()
        started, before = Clock.monotonic(), self._idle_or_ours()
        yield
        if before is not None and (after := self._idle_or_ours()) is not None:
            self._watched += (Clock.monotonic() - started) * len(self._cpus)
            self._explained += after - before
        if waited is not None:
            self._waits.append(max(0, (self._waited() or 0) - waited))
            self._steps += steps
        self._loop_ns.append(_time_python_loop(_LOOP_ROUNDS if self._gauges_speed else 1))

    def figures(self) -> dict[str, float]:
        """Call it after the timing, since the copy empties the CPU's caches."""
        if not any(self._loop_ns):
            return {}  # the steps' clock is not the machine's
        found = {}
        if self._gauges_speed:
            found["python_ms"] = statistics.median(self._loop_ns) / 1e6
            found["copy_ms"] = _time_copy() / 1e6
        if self._cpus and self._watched >= _LEAST_WATCHED_SECONDS * len(self._cpus):
            found["others_share"] = min(max(1 - self._explained / self._watched, 0.0), 1.0)
            if self._waits:
                found["waited_ms"] = 1e3 * sum(self._waits) / self._steps
                found["longest_wait_ms"] = 1e3 * max(self._waits)
        return found

    def _waited(self) -> float | None:
        waited = linux.waited_seconds(Unpatched.getpid()) if self._cpus else None
        return None if waited is None else waited + linux.stolen_seconds(self._cpus)

    def _idle_or_ours(self) -> float | None:
        idle = linux.idle_seconds(self._cpus)
        if idle is None:
            return None
        return idle + Clock.cpu_ns() / 1e9 + linux.childrens_cpu_seconds(Unpatched.getpid())


def _time_python_loop(rounds: int) -> int:
    table = {}
    started = Clock.now_ns()
    for number in range(rounds):
        table[number & 255] = str(number) + "x"
    return Clock.now_ns() - started


def _time_copy() -> float:
    # Not through malloc, which would adapt its thresholds to this block, and so change later steps.
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    times = []
    with mmap.mmap(-1, 2 * _COPY_BYTES, flags) as memory:
        for _ in range(_COPIES):
            started = Clock.now_ns()
            memory.move(_COPY_BYTES, 0, _COPY_BYTES)
            times.append(Clock.now_ns() - started)
    return statistics.median(times)
