"""Measuring on CPU: the host's clock, and memory from live storages and allocator events."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from pytest_recbench.clock import Clock
from pytest_recbench.measure.census import storages_of
from pytest_recbench.measure.device import Stopwatch


class CpuDevice:
    torch_device = torch.device("cpu")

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
        # The older profiler, because Kineto prints on every start and takes far longer to read.
        torch.autograd._enable_profiler_legacy(
            ProfilerConfig(
                ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
            )
        )
        # Allocations alone: with an event for each operator too, this pass takes ten times as long.
        torch.autograd._enable_record_function(False)
        try:
            run()
            gc.collect()  # the profiler must see these frees, or it keeps their sizes for later
        finally:
            torch.autograd._enable_record_function(True)
            threads: Any = torch.autograd._disable_profiler_legacy()
        events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
        events = sorted(events, key=events[0].cpu_elapsed_us) if events else []
        return live + max(itertools.accumulate((e.cpu_memory_usage() for e in events), initial=0))

    def counters(self) -> dict[str, float]:
        return {}

    def figures(self, step_ns: list[int]) -> dict[str, float]:
        return {}


def _live_bytes(used: Iterable[torch.UntypedStorage]) -> int:
    """Tensors made since the test began, and older ones that the step uses.

    Objects from before the test are frozen, and so not listed: other test files' globals must
    not count.
    """
    storages = list(used)
    with torch._C.DisableTorchFunction():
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
