"""Every private part of torch that measuring uses. Check this file when torch is upgraded."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

Future = torch._C.Future
without_subclass_hooks = torch._C.DisableTorchFunction

OnOperator = Callable[[Any, Any, dict[str, Any]], Any]
"""Is given an operator, its arguments and its keyword arguments. It must run the operator."""

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def intercepting_operators(on_operator: OnOperator) -> AbstractContextManager[object]:
    """Sees the operators that this thread and autograd's dispatch, but not those inside them."""
    # Hiding from Dynamo imports it, which takes a second. Where it is not loaded, skip that.
    return (_ModeBesideDynamo if "torch._dynamo" in sys.modules else _Mode)(on_operator)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_operator: OnOperator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_operator = on_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code would run eagerly while we watch

    def __torch_dispatch__(
        self, func: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
            return func(*args, **kwargs)  # a compiler is tracing, and nothing runs
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor first turns into plain operators
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        return self._on_operator(func, args, kwargs)


class _ModeBesideDynamo(_Mode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    __torch_dispatch__ = _Mode.__torch_dispatch__  # torch wraps what the class itself defines


def operator_name(operator: Any) -> str:
    """Such as "aten::add", whatever the overload."""
    return str(operator._schema.name if hasattr(operator, "_schema") else operator.name())


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def cuda_seed() -> int | None:
    """The seed that CUDA has, or will get when it starts. Also on a machine without it."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed()
    queued = torch.cuda._lazy_seed_tracker.manual_seed_all_cb
    seed = inspect.getclosurevars(queued[0]).nonlocals.get("seed") if queued else None
    return None if seed is None else int(seed) % 2**64


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_profiler_on() -> bool:
    return bool(torch.autograd._profiler_enabled())


def compilations() -> int:
    """How many frames torch.compile has worked on so far."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return sum(frames.FRAME_COMPILE_COUNTER.values()) if frames else 0


def start_cpu_allocation_log() -> None:
    # The older profiler, because Kineto prints on every start and takes far longer to read.
    torch.autograd._enable_profiler_legacy(
        ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    )
    # Allocations alone: with an event for each operator too, a step takes ten times as long.
    torch.autograd._enable_record_function(False)


def stop_cpu_allocation_log() -> list[int]:
    """The bytes of each allocation, and negative for each free, in their order."""
    torch.autograd._enable_record_function(True)
    threads: Any = torch.autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    events = sorted(events, key=events[0].cpu_elapsed_us) if events else []
    return [event.cpu_memory_usage() for event in events]


@contextlib.contextmanager
def cuda_memory_history(snapshot: Path, entries: int) -> Iterator[None]:
    torch.cuda.memory._record_memory_history(max_entries=entries)
    try:
        yield
        snapshot.parent.mkdir(parents=True, exist_ok=True)
        torch.cuda.memory._dump_snapshot(str(snapshot))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
