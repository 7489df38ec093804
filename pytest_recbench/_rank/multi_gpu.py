"""The `multi_gpu` fixture's value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist


@dataclass(frozen=True)
class MultiGpu:
    """This rank's place among the others.

    `shared_path` is a folder common to the ranks of one machine; `tmp_path` is each rank's own.
    """

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device
    backend: str
    group: dist.ProcessGroup
    shared_path: Path
    _barrier: Callable[[], None] = field(repr=False)

    def barrier(self) -> None:
        """Wait for this rank's device, then for all ranks. It is not counted as a collective."""
        self._barrier()
