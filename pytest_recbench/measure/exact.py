"""The pass that reads no clock. It comes first, so its step numbers are the same in every run."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator

from pytest_recbench.launch import linux
from pytest_recbench.measure.census import Census
from pytest_recbench.measure.device import Device
from pytest_recbench.measure.step import Step, whole
from pytest_recbench.measure.timing import collector_paused
from pytest_recbench.metrics import MB
from pytest_recbench.rank.peers import Peers

# Lazy set-up is over by then: DistributedDataParallel rebuilds its buckets in the third step.
_FIRST_STEPS = 3
_MEMORY_ROUNDS = 3


def exact_figures(step: Step, device: Device, peers: Peers, memory: bool) -> dict[str, float]:
    peers.announce("running the first steps")
    for _ in range(whole(_FIRST_STEPS, step.cycle)):
        with step.lazy.watching():  # anew each time, for a step that imports TorchRec itself
            step.prepare()
            step.run()
        gc.collect()

    peers.announce("counting operators and memory")
    census = Census.create()

    def counted_step() -> None:
        with census:
            step.run()

    def peak_of(run: Callable[[], None]) -> int:
        step.prepare()
        with collector_paused():
            peers.line_up()
            if memory:
                return device.peak_bytes(run, census.living_storages())
            run()
            return 0

    peers.line_up()  # starts the barrier's threads, which must not inherit what follows
    with step.lazy.watching(), _prompt_frees():
        # The census disturbs these peaks, but they teach the profiler the sizes of blocks that
        # the next steps free.
        for _ in range(step.cycle):
            peak_of(counted_step)
        rounds = [
            [peak_of(step.run) for _ in range(step.cycle)] for _ in range(_MEMORY_ROUNDS * memory)
        ]
    step.lazy.stop_needless_search()
    figures = {
        "collective_calls": census.collective_calls / step.cycle,
        "collective_mb": census.collective_bytes / step.cycle / MB,
        "operator_calls": census.operator_calls / step.cycle,
    }
    if memory:
        # A late free can only add to a peak, so each step of the cycle counts at its least.
        figures["memory_peak_mb"] = max(map(min, zip(*rounds, strict=True))) / MB
    return figures


@contextlib.contextmanager
def _prompt_frees() -> Iterator[None]:
    """Gloo's thread wakes ours before it drops a collective's tensors, so peaks vary by a race.

    A Gloo rank's threads do not preempt each other on waking, so on one core Gloo's always wins.
    """
    us = threading.get_native_id()
    threads = [us, *(thread for thread, name in linux.threads().items() if "gloo" in name)]
    before = {thread: linux.pin(thread, [min(os.sched_getaffinity(us))]) for thread in threads}
    try:
        yield
    finally:
        for thread, cpus in before.items():
            linux.pin(thread, cpus)
