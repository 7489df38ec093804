"""Measuring on CUDA: events for time, and the caching allocator's own peak for memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

import torch

from pytest_recbench.measure.device import Stopwatch
from pytest_recbench.metrics import MB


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
