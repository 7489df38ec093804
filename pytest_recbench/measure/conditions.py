"""The conditions of a measurement: tracers, recompiles and library versions."""

from __future__ import annotations

import platform
import sys
import tracemalloc

import torch

_LIBRARIES = ("torch", "torchrec", "fbgemm_gpu")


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
    if torch.autograd._profiler_enabled():
        return "torch's profiler"
    return "tracemalloc" if tracemalloc.is_tracing() else None


def compilations() -> int:
    """How many frames torch.compile has worked on so far."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return sum(frames.FRAME_COMPILE_COUNTER.values()) if frames else 0


def versions(uses_torchrec: bool) -> dict[str, str]:
    found = {"python": platform.python_version()}
    # Whether TorchRec is loaded also depends on which other test files were collected.
    for name in _LIBRARIES if uses_torchrec else _LIBRARIES[:1]:
        module = sys.modules.get(f"{name}.version") if name == "torchrec" else None
        if version := getattr(module or sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found
