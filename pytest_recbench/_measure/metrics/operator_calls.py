"""`operator_calls`: the operators that a step dispatches, without those inside them."""

from __future__ import annotations

from typing import Any

from pytest_recbench._measure import torch_internals
from pytest_recbench._measure.metrics.base import Watcher


class OperatorCalls(Watcher):
    metrics = ("operator_calls",)
    is_frequent = True

    def after_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.add("operator_calls", 1, torch_internals.operator_name(operator))
