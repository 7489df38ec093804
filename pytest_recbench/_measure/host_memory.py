"""`host_growth_kb`: what steps leave behind in Python's and NumPy's memory."""

from __future__ import annotations

import array
import contextlib
import gc
import itertools
import tracemalloc
from collections import Counter
from collections.abc import Iterator

from pytest_recbench._aggregate import steady
from pytest_recbench._core.metrics import KB
from pytest_recbench._ipc.peers import Peers
from pytest_recbench._measure.call_sites import Line, Stack, owner
from pytest_recbench._measure.collector import collector_off
from pytest_recbench._measure.step import Step, whole
from pytest_recbench._measure.window import AFFORDABLE, LEAK, PATIENCE_FOR_GROWTH

# Tracing makes a step half as slow again, so it runs only where a cheap estimate shows this much.
RESOLUTION = 4 * KB
_TRACED_FRAMES = 30
_STEPS_FOR_SITES = 10


def traced_growth(step: Step, stretch: int, peers: Peers) -> float:
    """Bytes a step. All ranks run stretches of steps until it stops, or their patience ends."""
    levels = array.array("q", bytes(8 * stretch * PATIENCE_FOR_GROWTH))  # it must not grow itself
    growth = 0.0
    with _tracing(step, frames=1):
        for done in range(stretch, len(levels) + 1, stretch):
            for number in range(done - stretch, done):
                _run(step, is_thorough=number % stretch == 0)
                levels[number] = tracemalloc.get_traced_memory()[0]
            growth = steady.growth(levels[:done], stretch)
            own = [growth < LEAK, levels[done - 1] > AFFORDABLE]
            ranks = peers.agree("the host's growth", own)
            has_ended = all(rank[0] for rank in ranks) or any(rank[1] for rank in ranks)
            if done > stretch and has_ended:
                break
    return growth


def growth_by_site(step: Step, period: int) -> Counter[Stack]:
    """Bytes a step, over a few steps: whole tracebacks make allocating very slow."""
    count, sizes = whole(_STEPS_FOR_SITES, period), []
    with _tracing(step, _TRACED_FRAMES):
        for _ in range(2):
            for number in range(count):
                _run(step, is_thorough=number == count - 1)
            sizes.append(_by_site())
    return Counter({stack: size // count for stack, size in (sizes[1] - sizes[0]).items()})


@contextlib.contextmanager
def _tracing(step: Step, frames: int) -> Iterator[None]:
    with step.lazy.watching(), collector_off():
        tracemalloc.start(frames)
        try:
            yield
        finally:
            tracemalloc.stop()


def _run(step: Step, is_thorough: bool) -> None:
    step.prepare()
    step.run()
    gc.collect(2 if is_thorough else 1)


def _by_site() -> Counter[Stack]:
    sizes: Counter[Stack] = Counter()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        frames = list(reversed(statistic.traceback))
        # What is ours, and whatever called the step, stands outside our innermost frame.
        inside = itertools.takewhile(lambda frame: owner(frame.filename) != "recbench", frames)
        users = (frame for frame in inside if owner(frame.filename) == "user")
        if stack := tuple(Line(frame.filename, frame.lineno, "") for frame in users):
            sizes[stack] += statistic.size
    return sizes
