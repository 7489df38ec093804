"""All that works around a fault of TorchRec's, each with the versions where it was seen."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import comm_ops
from torchrec.distributed.types import Awaitable, LazyAwaitable, ShardedModule

from pytest_recbench.errors import UnsupportedError


class _Watch:
    unwaited: dict[int, Any] | None = None
    modules: dict[int, Any] | None = None


@contextlib.contextmanager
def watching_sharded_modules(unwaited: dict[int, Any], modules: dict[int, Any]) -> Iterator[None]:
    """Note the sharded modules that are called, and their outputs until those are waited for.

    1.8, 1.9: a forward returns before its last collective has finished, and a second `wait()`
    raises a bare AssertionError. So waiting is made repeatable, and left to the end of the step.
    """
    _patch_lazy_outputs()
    _Watch.unwaited, _Watch.modules = unwaited, modules
    try:
        yield
    finally:
        _Watch.unwaited = _Watch.modules = None
        unwaited.clear()


@functools.cache
def _patch_lazy_outputs() -> None:
    def wait_once(self: Any) -> Any:
        if self._result is None:
            self._result = Awaitable.wait(self)
            if _Watch.unwaited:
                _Watch.unwaited.pop(id(self), None)
        return self._result

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        output = super(ShardedModule, self).__call__(*args, **kwargs)
        if _Watch.unwaited is not None and _Watch.modules is not None:
            _Watch.modules[id(self)] = self
            for part in output if type(output) is tuple else (output,):
                if isinstance(part, LazyAwaitable) and part._result is None:
                    _Watch.unwaited[id(part)] = part
        return output

    LazyAwaitable.wait = wait_once
    ShardedModule.__call__ = call


def offering(sharder: Any, sharding_types: Sequence[str]) -> Any:
    """A copy of the sharder that also offers these types.

    1.8, 1.9: on CPU, sharders do not offer the row-wise types, although they run.
    """
    widened = copy.copy(sharder)
    widened.sharding_types = lambda compute_device_type: list(
        dict.fromkeys([*sharder.sharding_types(compute_device_type), *sharding_types])
    )
    return widened


def preferring_fused(sharder: Any) -> Any:
    """1.8, 1.9: a plan by hand takes the slow dense kernel wherever its sharder offers that."""
    narrowed = copy.copy(sharder)
    narrowed.compute_kernels = lambda sharding_type, compute_device_type: [
        "dense" if sharding_type == "data_parallel" else "fused"
    ]
    return narrowed


@torch.no_grad()
def load_weights(sharded: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """1.8, 1.9: sharding a module whose weights are on the CPU draws new ones."""
    state = sharded.state_dict()
    for key, source in weights.items():
        target = state[key]
        if not isinstance(target, ShardedTensor):
            target.copy_(source)
            continue
        for shard in target.local_shards():
            spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
            shard.tensor.copy_(source[tuple(slice(start, start + size) for start, size in spans)])


@functools.cache
def refuse_uneven_backward_on_gloo() -> None:
    """1.8, 1.9: a row-wise backward gathers tensors of different sizes, which Gloo cannot do."""
    backward = comm_ops.ReduceScatterV_Wait.backward

    def checked(ctx: Any, grad_output: torch.Tensor) -> Any:
        splits = ctx.myreq.rsi.input_splits
        if len(set(splits)) > 1 and dist.get_backend(ctx.pg) == "gloo":
            raise UnsupportedError(
                "Gloo cannot run a row-wise backward on batches whose sizes differ across ranks. "
                "Use uneven=False, table_wise or column_wise sharding, or time the forward alone."
            )
        return backward(ctx, grad_output)

    comm_ops.ReduceScatterV_Wait.backward = staticmethod(checked)
