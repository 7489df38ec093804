"""Counts the operators and collectives of a step, and notes the storages that it uses."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_COLLECTIVE_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd"}
_NOT_COLLECTIVES = {"wait_tensor", "_wrap_tensor_autograd", "check_for_nan"}
_WITHOUT_PAYLOAD = {"barrier", "monitored_barrier_", "recv_", "recv_any_source_", "irecv"}

Observer = Callable[[Any, Any, dict[str, Any]], Any]
"""Runs each operator, and does its own counting."""


class Census(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: Observer | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer
        self.operator_calls = 0
        self.collective_calls = 0
        self.collective_bytes = 0
        self._seen: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._seen = weakref.WeakValueDictionary()

    @staticmethod
    def create(observer: Observer | None = None) -> Census:
        # Hiding from Dynamo imports it, which takes a second. Where it is not loaded, skip that.
        return (_CensusBesideDynamo if "torch._dynamo" in sys.modules else Census)(observer)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code would run eagerly while we watch

    def living_storages(self) -> Iterator[torch.UntypedStorage]:
        yield from self._seen.values()

    def __torch_dispatch__(
        self, func: Any, types: Sequence[Any], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(_FAKE_MODE) is not None:
            return func(*args, **kwargs)  # a compiler is tracing, and nothing runs
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor first turns into plain operators
        if self._observer:
            return self._observer(func, args, kwargs)
        result = func(*args, **kwargs)
        if func.namespace != "profiler":
            self.operator_calls += 1
        if (payload := payload_bytes(func, args, kwargs)) is not None:
            self.collective_calls += 1
            self.collective_bytes += payload
        with torch._C.DisableTorchFunction():
            for tensor in _tensors([args, list(kwargs.values()), result]):
                for storage in storages_of(tensor):
                    self._seen[id(storage)] = storage
        return result


class _CensusBesideDynamo(Census):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return True

    __torch_dispatch__ = Census.__torch_dispatch__  # torch wraps what the class itself defines


def payload_bytes(func: Any, args: Any, kwargs: Mapping[str, Any]) -> int | None:
    """None for an operator that is no collective."""
    if func.namespace not in _COLLECTIVE_NAMESPACES:
        return None
    name = func._schema.name.partition("::")[2]
    if name in _NOT_COLLECTIVES:
        return None
    if name in _WITHOUT_PAYLOAD:
        return 0
    names = (argument.name for argument in func._schema.arguments)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return sum(map(_size, _tensors([v for key, v in given.items() if not key.startswith("out")])))


def is_wait(func: Any) -> bool:
    return func.namespace in _COLLECTIVE_NAMESPACES and func._schema.name.endswith("::wait_tensor")


def new_bytes(args: Any, kwargs: Mapping[str, Any], result: Any) -> int:
    """What an operator has allocated for its result."""

    def sizes(value: object) -> dict[int, int]:
        return {s.data_ptr(): s.nbytes() for each in _tensors(value) for s in storages_of(each)}

    with torch._C.DisableTorchFunction():
        old = sizes([args, list(kwargs.values())])
        return sum(size for address, size in sizes(result).items() if address not in old)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those that hold real memory. A wrapper subclass has none: its inner tensors do."""
    if tensor.layout == torch.sparse_coo:
        return [part.untyped_storage() for part in (tensor._indices(), tensor._values())]
    try:
        storage = tensor.untyped_storage()
        return [storage] if storage.device.type != "meta" and storage.data_ptr() else []
    except RuntimeError:
        return []


def _size(tensor: torch.Tensor) -> int:
    parts = (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)
    return sum(part.numel() * part.element_size() for part in parts)


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
