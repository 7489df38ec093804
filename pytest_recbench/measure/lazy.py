"""Finishes the work that a step has only started."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

_MAX_DEPTH = 8  # also ends the walk through a container that holds itself


class LazyOutputs:
    """Waits for what a step returns, and for sharded outputs that it dropped."""

    def __init__(self) -> None:
        self.unwaited: dict[int, Any] = {}  # the TorchRec side fills and empties it
        self.sharded_modules: dict[int, Any] = {}
        self._waits: dict[type, Callable[[Any, int], object] | None] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if "torchrec" not in sys.modules:
            yield
            return
        from pytest_recbench.torchrec.workarounds import watching_sharded_modules

        with watching_sharded_modules(self.unwaited, self.sharded_modules):
            yield

    def finish_step(self, output: object) -> None:
        # This runs inside the timing, so the common case is one look-up.
        if self._waits.get(type(output), True) is not None:
            self._wait(output, 0)
        while self.unwaited:
            # In the order of their making, which is the same on all ranks.
            self.unwaited.pop(next(iter(self.unwaited))).wait()

    def _wait(self, output: object, depth: int) -> None:
        kind = type(output)
        if kind not in self._waits:
            self._waits[kind] = self._way_to_wait(kind)
        if (wait := self._waits[kind]) and depth < _MAX_DEPTH:
            wait(output, depth + 1)

    def _way_to_wait(self, kind: type) -> Callable[[Any, int], object] | None:
        def each(items: Any, depth: int) -> None:
            for item in items:
                self._wait(item, depth)

        if issubclass(kind, dist.Work):
            # A second wait on a Gloo send or receive never returns.
            return lambda work, _: work.is_completed() or work.wait()
        if issubclass(kind, concurrent.futures.Future):
            return lambda future, depth: self._wait(future.result(), depth)
        if issubclass(kind, torch._C.Future) or _is_awaitable(kind):
            return lambda lazy, depth: self._wait(lazy.wait(), depth)
        if issubclass(kind, Mapping):
            return lambda mapping, depth: each(mapping.values(), depth)
        if issubclass(kind, list | tuple):
            return each
        if dataclasses.is_dataclass(kind):
            names = [field.name for field in dataclasses.fields(kind)]
            return lambda record, depth: each([getattr(record, n, None) for n in names], depth)
        return None


def _is_awaitable(kind: type) -> bool:
    """By name, so that neither TorchRec nor the functional collectives need importing."""
    return any(
        (base.__module__.partition(".")[0], base.__name__)
        in (("torchrec", "Awaitable"), ("torch", "AsyncCollectiveTensor"))
        for base in kind.__mro__
    )
