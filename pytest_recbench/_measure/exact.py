"""The pass that reads no clock. It comes first, so its step numbers are the same in every run."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_recbench._core import linux
from pytest_recbench._core.metrics import MB
from pytest_recbench._ipc.peers import Peers
from pytest_recbench._measure import gloo_threads, torch_internals
from pytest_recbench._measure.devices.base import Device
from pytest_recbench._measure.metrics import WATCHERS
from pytest_recbench._measure.operators import storages_of, tensors_in
from pytest_recbench._measure.step import Step, whole
from pytest_recbench._measure.timing import collector_paused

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
    totals = {name: 0.0 for kind in WATCHERS for name in kind.metrics}
    used: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()

    def add(metric: str, amount: float) -> None:
        totals[metric] += amount

    watchers = [kind(add) for kind in WATCHERS]

    def on_operator(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        for watcher in watchers:
            watcher.after_operator(operator, args, kwargs, result)
        with torch_internals.without_subclass_hooks():
            for tensor in tensors_in([args, list(kwargs.values()), result]):
                used.update({id(storage): storage for storage in storages_of(tensor)})
        return result

    def counted_step() -> None:
        with contextlib.ExitStack() as watching:
            for watcher in watchers:
                watching.enter_context(watcher.around_step())
            watching.enter_context(torch_internals.intercepting_operators(on_operator))
            step.run()

    def peak_of(run: Callable[[], None]) -> int:
        step.prepare()
        with collector_paused():
            peers.barrier()
            if memory:
                return device.peak_bytes(run, used.values())
            run()
            return 0

    peers.barrier()  # starts the barrier's threads, which must not inherit what follows
    with step.lazy.watching(), _prompt_frees():
        # Counting disturbs these peaks, but they teach the profiler the sizes of blocks that
        # the next steps free.
        for _ in range(step.cycle):
            peak_of(counted_step)
        rounds = [
            [peak_of(step.run) for _ in range(step.cycle)] for _ in range(_MEMORY_ROUNDS * memory)
        ]
    step.lazy.stop_needless_search()
    figures = {name: total / step.cycle for name, total in totals.items()}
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
        with gloo_threads.without_preemption():
            yield
    finally:
        for thread, cpus in before.items():
            linux.pin(thread, cpus)
