"""The `sharded_module` fixture's value."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingEnv

from pytest_recbench.rank.context import RankContext
from pytest_recbench.torchrec import workarounds
from pytest_recbench.torchrec.inspection import sharded_parts
from pytest_recbench.torchrec.parts import Part, shardable_parts
from pytest_recbench.torchrec.planning import Planning
from pytest_recbench.torchrec.support import BatchGuard


class ShardedModuleFactory:
    def __init__(self, context: RankContext) -> None:
        self._context = context

    def __call__(
        self,
        module: nn.Module,
        sharding: Any = None,
        kernel: Any = None,
        *,
        plan: Any = None,
        planner: Any = None,
        sharders: Sequence[Any] | None = None,
    ) -> Any:
        """Shard `module` over the ranks, in place, as a `DistributedModelParallel`.

        `sharding` and `kernel` are names, TorchRec's enums, or mappings by table; None lets the
        planner choose. What was asked for is what runs, or UnsupportedError says what to use
        instead. Real weights are kept.
        """
        __tracebackhide__ = True
        context, place = self._context, self._context.place
        context.recbench.warn_if_set_up_is_timed("sharded_module")
        sharders = get_default_sharders() if sharders is None else list(sharders)
        parts = shardable_parts(module, sharders)
        made = Planning(module, parts, sharders, place).plan(sharding, kernel, plan, planner, False)
        context.peers.agree(f"sharded_module, with the plan {_fingerprint(made)}")
        weights = {part.path: _real_weights(part) for part in parts}
        # Ranks draw different amounts for their shards, and their generators must stay in step.
        with torch.random.fork_rng([place.device] if place.device.type == "cuda" else []):
            model = DistributedModelParallel(
                module,
                env=ShardingEnv.from_process_group(place.group),
                device=place.device,
                plan=made,
                sharders=sharders,
                init_data_parallel=False,
            )
        sharded = dict(sharded_parts(model.module))
        for part in parts:
            workarounds.load_weights(sharded[part.path], weights[part.path])
            guard = BatchGuard(part, made.plan[part.path], None, place.device.type, context.peers)
            guard.guard(sharded[part.path])
            context.workload.add_tables(part.tables.values())
        workarounds.refuse_uneven_backward_on_gloo()
        model.init_data_parallel()
        return model


def _real_weights(part: Part) -> dict[str, torch.Tensor]:
    return {
        key: tensor
        for key, tensor in part.module.state_dict().items()
        if not tensor.is_meta and "_managed_collision_modules" not in key
    }


def _fingerprint(plan: Any) -> str:
    placements = sorted(
        (path, table, each.sharding_type, each.compute_kernel, each.ranks)
        for path, part in plan.plan.items()
        for table, each in part.items()
    )
    return hashlib.sha256(repr(placements).encode()).hexdigest()[:8]
