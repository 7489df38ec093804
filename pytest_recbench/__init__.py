"""Performance assertions for TorchRec and other torch.distributed code.

PYTEST_DONT_REWRITE: a spawned rank imports this package before pytest starts.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pytest_recbench.errors import RecbenchError, RecbenchWarning, UnsupportedError
from pytest_recbench.hooks.marker import perf_benchmark

if TYPE_CHECKING:
    from pytest_recbench.measure.recbench import Recbench
    from pytest_recbench.rank.place import MultiGpu
    from pytest_recbench.results import BenchmarkResult, RankResult

__all__ = [
    "BenchmarkResult",
    "MultiGpu",
    "RankResult",
    "Recbench",
    "RecbenchError",
    "RecbenchWarning",
    "UnsupportedError",
    "perf_benchmark",
]

# Loaded on first use, so that a suite with no benchmark never imports torch.
_LAZY_EXPORTS = {
    "BenchmarkResult": "results",
    "RankResult": "results",
    "MultiGpu": "rank.place",
    "Recbench": "measure.recbench",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
