"""Measuring on CPU: the host's clock, and memory from live storages and allocator events."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch.profiler import ProfilerActivity

from pytest_recbench._core.clock import Clock
from pytest_recbench._ipc.rank_config import RankConfig
from pytest_recbench._measure import torch_internals
from pytest_recbench._measure.devices.base import Stopwatch
from pytest_recbench._measure.operators import storages_of
from pytest_recbench.results import RankSample


class CpuDevice:
    forks_safely: ClassVar[bool] = True
    least_turn_steps: ClassVar[int] = 3
    profiler_activities: ClassVar[tuple[ProfilerActivity, ...]] = (ProfilerActivity.CPU,)
    needs_profiler_for_memory: ClassVar[bool] = True

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cpu")

    @staticmethod
    def environment(rank_config: RankConfig) -> dict[str, str]:
        return {}

    def synchronize(self) -> None:
        """CPU operators have finished when they return."""

    def stopwatch(self, steps: int) -> Stopwatch:
        stamps: list[int] = []
        append, now = stamps.append, Clock.now_ns
        return Stopwatch(
            lambda: append(now()),
            lambda: [end - start for start, end in itertools.pairwise(stamps)],
        )

    def stamp(self) -> int:
        return Clock.now_ns()

    def between(self, start: int, end: int) -> int:
        return end - start

    def recording_memory(self, snapshot: Path) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def peak_bytes(self, run: Callable[[], None], used: Iterable[torch.UntypedStorage]) -> int:
        live = _live_bytes(used)
        torch_internals.start_cpu_allocation_log()
        try:
            run()
            gc.collect()  # the profiler must see these frees, or it keeps their sizes for later
        finally:
            changes = torch_internals.stop_cpu_allocation_log()
        return live + max(itertools.accumulate(changes, initial=0))

    def counters(self) -> dict[str, float]:
        return {}

    def figures(self, step_ns: list[int]) -> dict[str, float]:
        return {}

    def notes(self, samples: Sequence[RankSample]) -> list[str]:
        return []


def _live_bytes(used: Iterable[torch.UntypedStorage]) -> int:
    """Tensors made since the test began, and older ones that the step uses.

    Objects from before the test are frozen, and so not listed: other test files' globals must
    not count.
    """
    storages = list(used)
    with torch_internals.without_subclass_hooks():
        for thing in gc.get_objects():
            if issubclass(type(thing), torch.Tensor):
                storages += storages_of(thing)
                if thing.is_leaf and thing.grad is not None:
                    storages += storages_of(thing.grad)
    spans = sorted(
        (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        for storage in storages
        if storage.device.type == "cpu"
    )
    total = covered = 0
    for start, end in spans:  # views from NumPy or DLPack overlap without sharing a storage
        total += max(0, end - max(start, covered))
        covered = max(covered, end)
    return total
