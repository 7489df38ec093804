"""`collective_calls` and `collective_mb`."""

from __future__ import annotations

from typing import Any

from pytest_recbench._core.metrics import MB
from pytest_recbench._measure.metrics.base import Watcher
from pytest_recbench._measure.operators import payload_bytes


class Collectives(Watcher):
    metrics = ("collective_calls", "collective_mb")

    def after_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if (payload := payload_bytes(operator, args, kwargs)) is not None:
            self.add("collective_calls", 1)
            self.add("collective_mb", payload / MB)
