"""Measuring on CUDA: events for time, and the caching allocator's own peak for memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from pytest_recbench.measure.device import Stopwatch
from pytest_recbench.metrics import MB

_HISTORY_ENTRIES = 100_000


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._events: list[torch.cuda.Event] = []
        torch.cuda.set_device(self.torch_device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def stopwatch(self, steps: int) -> Stopwatch:
        stream = torch.cuda.current_stream(self.torch_device)
        while len(self._events) <= steps:
            event = torch.cuda.Event(enable_timing=True)
            event.record(stream)  # CUDA makes an event on its first use, which must not be timed
            self._events.append(event)
        events = self._events[: steps + 1]
        unused = iter(events)
        return Stopwatch(
            lambda: next(unused).record(stream),
            lambda: [round(a.elapsed_time(b) * 1e6) for a, b in itertools.pairwise(events)],
        )

    def stamp(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.torch_device))
        return event

    def between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> int:
        return round(float(start.elapsed_time(end)) * 1e6)

    @contextlib.contextmanager
    def recording_memory(self, snapshot: Path) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(max_entries=_HISTORY_ENTRIES)
        try:
            yield
            snapshot.parent.mkdir(parents=True, exist_ok=True)
            torch.cuda.memory._dump_snapshot(str(snapshot))
        finally:
            torch.cuda.memory._record_memory_history(enabled=None)

    def peak_bytes(self, run: Callable[[], None], used: Iterable[torch.UntypedStorage]) -> int:
        self.synchronize()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        run()
        self.synchronize()
        return torch.cuda.max_memory_allocated(self.torch_device)

    def counters(self) -> dict[str, float]:
        return {
            "allocator_retries": torch.cuda.memory_stats(self.torch_device)["num_alloc_retries"]
        }

    def figures(self, step_ns: list[int]) -> dict[str, float]:
        return {
            "device_time_ms": sum(step_ns) / len(step_ns) / 1e6,
            "memory_reserved_mb": torch.cuda.max_memory_reserved(self.torch_device) / MB,
        }
