"""The conditions of a measurement: tracers and library versions."""

from __future__ import annotations

import platform
import sys
import tracemalloc
from collections.abc import Mapping

import torch

from pytest_recbench._measure import torch_internals


def tracer() -> str | None:
    """What slows Python down right now."""
    for function in (sys.gettrace(), sys.getprofile()):
        if function is not None:
            owner = getattr(function, "__module__", None) or type(function).__module__
            return {"bdb": "a debugger"}.get(owner, owner.partition(".")[0])
    if monitoring := getattr(sys, "monitoring", None):
        for tool in (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID, monitoring.PROFILER_ID):
            if name := monitoring.get_tool(tool):
                return str(name)
    if torch_internals.is_profiler_on():
        return "torch's profiler"
    return "tracemalloc" if tracemalloc.is_tracing() else None


def versions(libraries: Mapping[str, str]) -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__), **libraries}
