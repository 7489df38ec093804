"""`collective_calls` and `collective_mb`, on any thread and inside any operator."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from pytest_recbench._core.metrics import MB
from pytest_recbench._measure import torch_internals
from pytest_recbench._measure.metrics.base import Watcher
from pytest_recbench._measure.operators import payload_bytes


class Collectives(Watcher):
    metrics = ("collective_calls", "collective_mb")

    def around_window(self) -> contextlib.AbstractContextManager[object]:
        return torch_internals.intercepting_collectives(self._on_collective)

    def _on_collective(self, *call: Any) -> None:
        if threading.get_ident() == self.tally.thread:
            self.tally.as_ours(self._count, *call)
        else:
            self._count(*call)

    def _count(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if (payload := payload_bytes(operator, args, kwargs)) is not None:
            name = torch_internals.operator_name(operator)
            self.add("collective_calls", 1, name)
            self.add("collective_mb", payload / MB, name)
