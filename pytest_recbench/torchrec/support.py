"""Refuses, on every rank and before they run, the combinations that abort, hang or go wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import PoolingType

from pytest_recbench.errors import UnsupportedError
from pytest_recbench.rank.peers import Peers
from pytest_recbench.torchrec.parts import Part

SEQUENCE_SHARDINGS = ("table_wise", "row_wise", "column_wise", "data_parallel")
COLUMN_SHARDINGS = ("column_wise", "table_column_wise", "grid_shard")

_CPU_OPTIMIZERS = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ADAGRAD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
)


def check_table(part: Part, table: str, sharding: str | None, kernel: str | None, device: str) -> None:
    if reason := _table_problem(part, table, sharding, kernel, device):
        asked = " with ".join(filter(None, [sharding, kernel and f"the {kernel} kernel"]))
        raise UnsupportedError(f"table {table!r} cannot run as {asked} on {device}: {reason}.")


def _table_problem(
    part: Part, table: str, sharding: str | None, kernel: str | None, device: str
) -> str | None:
    on_cpu = device == "cpu"
    if part.manages_collisions and (sharding not in (None, "row_wise") or kernel == "dense"):
        return "managed collisions need row_wise sharding and the fused kernel"
    if part.is_sequence and sharding not in (None, *SEQUENCE_SHARDINGS):
        return "a sequence collection takes table_wise, row_wise or column_wise"
    if part.is_sequence and on_cpu and (kernel == "dense" or sharding == "data_parallel"):
        return (
            "FBGEMM's dense CPU kernel pools what a sequence collection must not, and corrupts "
            "memory. Use table_wise, row_wise or column_wise, with the fused kernel"
        )
    if sharding == "data_parallel" and kernel not in (None, "dense"):
        return "data_parallel has only the dense kernel. Leave kernel out"
    if on_cpu and kernel not in (None, "fused", "dense"):
        return "the CPU has only the fused and dense kernels"
    if sharding == "grid_shard" and part.tables[table].pooling == PoolingType.MEAN:
        return "grid_shard gives wrong values for MEAN pooling. Use table_row_wise or column_wise"
    return None


def check_optimizer(optimizer: Any, device: str) -> None:
    if device == "cpu" and optimizer not in (None, *_CPU_OPTIMIZERS):
        raise UnsupportedError(
            f"FBGEMM has no fused {optimizer.value} optimizer for the CPU. "
            "Use sgd, adagrad or rowwise_adagrad."
        )


class BatchGuard:
    """Checks each kind of batch, plain or variable, when a sharded module first meets it."""

    def __init__(
        self, part: Part, placed: Mapping[str, Any], optimizer: Any, device: str, peers: Peers
    ) -> None:
        self._variable_problem = _variable_batch_problem(part, placed, optimizer, device)
        self._has_row_wise = any(each.sharding_type == "row_wise" for each in placed.values())
        self._peers = peers
        self._seen: list[bool] = []

    def guard(self, sharded: Any) -> None:
        # Train pipelines bypass forward, but everything goes through input_dist.
        input_dist = sharded.input_dist

        def checked(ctx: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            is_variable = getattr(features, "variable_stride_per_key", bool)()
            if is_variable not in self._seen:
                self._admit(is_variable)
            return input_dist(ctx, features, *args, **kwargs)

        sharded.input_dist = checked

    def _admit(self, is_variable: bool) -> None:
        __tracebackhide__ = True
        if len(set(self._peers.agree("a sharded module's first batch of a kind", is_variable))) > 1:
            raise UnsupportedError(
                "some ranks passed a variable batch and others a plain one. "
                "Give vbkjt_batch the same variable= on all ranks."
            )
        if is_variable and self._variable_problem:
            raise UnsupportedError(
                f"{self._variable_problem}, or make plain batches with "
                "vbkjt_batch(..., variable=False)."
            )
        if self._seen and (is_variable or self._has_row_wise):
            raise UnsupportedError(
                "a sharded module keeps to the kind of its first batch, variable or plain. "
                "Call sharded_module once for each kind."
            )
        self._seen.append(is_variable)


def _variable_batch_problem(
    part: Part, placed: Mapping[str, Any], optimizer: Any, device: str
) -> str | None:
    groups: dict[tuple[int, str], set[object]] = {}
    for table, each in placed.items():
        cannot = f"table {table!r} is {each.sharding_type} with the {each.compute_kernel} kernel, "
        cannot += f"which cannot take variable batches on {device}"
        if each.sharding_type == "grid_shard" or (device == "cpu" and each.compute_kernel == "dense"):
            return f"{cannot}. Use table_wise, row_wise or column_wise with the fused kernel"
        config = part.tables[table]
        for rank in each.ranks or ():
            kind = (config.data_type, getattr(config, "pooling", None))
            groups.setdefault((rank, each.sharding_type), set()).add(kind)
    if part.is_sequence:
        return None
    if optimizer == EmbOptimType.EXACT_ADAGRAD:
        return "FBGEMM's adagrad cannot take variable batches. Use sgd or rowwise_adagrad"
    if device == "cpu" and any(len(kinds) > 1 for kinds in groups.values()):
        return (
            "on CPU, variable batches need one data type and one pooling among a rank's tables. "
            "Put the others in a collection of their own"
        )
    return None
