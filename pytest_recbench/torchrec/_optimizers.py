"""Fused optimizers, which run inside a table's backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

from pytest_recbench._core import validate
from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.torchrec import _workarounds
from pytest_recbench.torchrec._shardable import Shardable

_NAMES = {member.value: member for member in EmbOptimType} | {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_ON_CPU = (EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD)


def fused_parameters(optimizer: Any) -> dict[str, Any] | None:
    """From a name, a class or an EmbOptimType, alone or in a pair with options such as `lr`."""
    if optimizer is None:
        return None
    kind, options = (
        optimizer if isinstance(optimizer, tuple) and len(optimizer) == 2 else (optimizer, {})
    )
    if not isinstance(options, Mapping):
        raise RecbenchError(f'optimizer must look like ("sgd", {{"lr": 0.1}}), not {optimizer!r}')
    return {**options, "optimizer": _kind(kind)}


def _kind(optimizer: Any) -> Any:
    if isinstance(optimizer, EmbOptimType):
        return optimizer
    if not isinstance(optimizer, type):
        return _NAMES[validate.one_of("optimizer", optimizer, _NAMES)]
    try:
        return optimizer_type_to_emb_opt_type(optimizer)
    except ValueError:
        raise UnsupportedError(
            f"FBGEMM has no fused {optimizer.__name__}. Use sgd, adagrad or rowwise_adagrad."
        ) from None


@contextlib.contextmanager
def attached(
    parameters: dict[str, Any] | None, parts: Sequence[Shardable], plan: Any
) -> Iterator[None]:
    """Put the optimizer where sharding looks for it, with no hook on the user's own module."""
    with contextlib.ExitStack() as undo:
        weights = [weight for part in parts for weight in _fused_weights(part, plan)]
        if parameters and not weights:
            raise UnsupportedError(
                "optimizer= sets a fused optimizer, and no table here has a fused kernel. Train "
                "data_parallel and dense tables with a torch optimizer over model.parameters()."
            )
        for weight in weights if parameters else ():
            undo.enter_context(_workarounds.marked_with_optimizer(weight, parameters or {}))
        yield


def checked_optimizers(part: Shardable, plan: Any, device: str) -> set[Any]:
    """The optimizers of a part's fused tables, wherever the user has named them."""
    found = set()
    for weight in _fused_weights(part, plan):
        (kind,) = getattr(weight, "_optimizer_classes", [None])
        (options,) = getattr(weight, "_optimizer_kwargs", [{}])
        of_sharder = (getattr(part.sharder, "fused_params", None) or {}).get("optimizer")
        found.add(_kind(options.get("optimizer") or kind or of_sharder or "sgd"))
    for optimizer in found:
        if device == "cpu" and optimizer not in _ON_CPU:
            # FBGEMM would say so only on the ranks that hold a shard.
            raise UnsupportedError(
                f"FBGEMM has no fused {optimizer.value} optimizer for the CPU. "
                "Use sgd, adagrad or rowwise_adagrad."
            )
    return found


def _fused_weights(part: Shardable, plan: Any) -> list[Any]:
    return [
        weight
        for table, weight in part.sharder.shardable_parameters(part.module).items()
        if plan.plan[part.path][table].compute_kernel not in ("dense", "quant")
    ]
