"""Finishes the work that a step has only started."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CoroutineType, GeneratorType
from typing import Any

import torch.distributed as dist

from pytest_recbench._measure import adapters, torch_internals
from pytest_recbench.errors import RecbenchError

_MAX_DEPTH = 8  # also ends the walk through a container that holds itself


class LazyOutputs:
    """Waits for what a step returns, and for sharded outputs that it dropped."""

    def __init__(self) -> None:
        self.unwaited: dict[int, Any] = {}  # an adapter fills and empties it
        self.sharded_modules: dict[int, Any] = {}
        self._waits: dict[type, Callable[[Any, int], object] | None] = {}
        self._searches = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for adapter in adapters.active():
                stack.enter_context(adapter.watching(self.unwaited, self.sharded_modules))
            yield

    def finish_step(self, output: object) -> None:
        # This runs inside the timing, so the common case is one look-up.
        if self._waits.get(type(output), True) is not None:
            self._wait(output, 0)
        while self.unwaited:
            # In the order of their making, which is the same on all ranks.
            self.unwaited.pop(next(iter(self.unwaited))).wait()

    def stop_needless_search(self) -> None:
        """After the untimed steps: if no output held anything lazy, time no search for it."""
        if all(wait in (None, self._each) for wait in self._waits.values()):
            self._searches = False
            self._waits.clear()

    def _wait(self, output: Any, depth: int) -> None:
        kind = type(output)
        if depth == 0 and kind in (CoroutineType, GeneratorType):
            output.close()
            raise RecbenchError(
                f"the step returned a {kind.__name__}, whose code has not run and so was not "
                "timed. Run it inside the step, with asyncio.run(...) or list(...)."
            )
        if kind not in self._waits and kind not in (CoroutineType, GeneratorType):
            self._waits[kind] = self._way_to_wait(kind)
        if (wait := self._waits.get(kind)) and depth < _MAX_DEPTH:
            wait(output, depth + 1)

    def _way_to_wait(self, kind: type) -> Callable[[Any, int], object] | None:
        if issubclass(kind, dist.Work):
            # A second wait on a Gloo send or receive never returns.
            return lambda work, _: work.is_completed() or work.wait()
        if issubclass(kind, concurrent.futures.Future):
            return lambda future, depth: self._wait(future.result(), depth)
        if issubclass(kind, torch_internals.Future) or _is_awaitable(kind):
            return lambda lazy, _: lazy.wait()
        is_container = issubclass(kind, Mapping | list | tuple) or dataclasses.is_dataclass(kind)
        return self._each if is_container and self._searches else None

    def _each(self, container: Any, depth: int) -> None:
        for member in members(container) or ():
            self._wait(member, depth)


def members(value: Any) -> Iterable[Any] | None:
    """What a list, a tuple, a mapping or a dataclass holds; None for anything else."""
    kind = type(value)  # not isinstance, which could wake a lazy value
    if issubclass(kind, list | tuple):
        return (member for member in value)
    if issubclass(kind, Mapping):
        return (member for member in value.values())
    if dataclasses.is_dataclass(kind):
        return (getattr(value, field.name, None) for field in dataclasses.fields(kind))
    return None


def _is_awaitable(kind: type) -> bool:
    # By name, so that the functional collectives need no importing.
    is_functional = any(base.__name__ == "AsyncCollectiveTensor" for base in kind.__mro__)
    return is_functional or any(adapter.is_awaitable(kind) for adapter in adapters.active())
