"""`jit=`: scripts or compiles the dense parts of a model, around its sharded ones."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn
from torchrec.distributed.types import ShardedModule

from pytest_recbench.errors import UnsupportedError

JITS = ("script", "compile")


def apply_jit(model: nn.Module, jit: str) -> None:
    """Call it after sharding has made the parameters, and before they are wrapped for replicas."""
    if jit == "compile" and torch._dynamo.config.disable:
        raise UnsupportedError('jit="compile" would run eagerly, because Dynamo is disabled')
    children = list(_dense_children(model))
    if not children:
        raise UnsupportedError(
            f'jit="{jit}" works on the dense submodules of a model, and this one has none. '
            "A sharded collection cannot be scripted, and compiles only into dozens of pieces."
        )
    for parent, name, child in children:
        if jit == "compile":
            setattr(parent, name, torch.compile(child))
            continue
        try:
            scripted = torch.jit.script(child)
        except Exception as error:  # TorchScript's front end raises many unrelated types
            raise UnsupportedError(
                f'jit="script" cannot script the submodule {name!r} ({type(child).__name__}). '
                f'Try jit="compile", or script the other parts yourself. {error}'
            ) from error
        if not isinstance(scripted, torch.jit.ScriptModule):
            raise UnsupportedError('jit="script" would run eagerly, because PYTORCH_JIT=0 is set')
        setattr(parent, name, scripted)


def _dense_children(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    if isinstance(module, ShardedModule):
        return
    for name, child in module.named_children():
        has_no_forward = type(child).forward is nn.Module.forward  # such as a ModuleList
        if has_no_forward or any(isinstance(part, ShardedModule) for part in child.modules()):
            yield from _dense_children(child)
        else:
            yield module, name, child
