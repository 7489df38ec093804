"""Python's cycle collector. A rank starts with all older objects frozen, so that it skips them."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator

import torch

_THAWED: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def thaw(made_by_this_rank: object) -> None:
    """For a step that calls gc.collect(), which in the user's loop visits every loaded library.

    Collections that start by themselves need none of this: they are rarer as the heap is larger.
    """
    young = gc.get_objects()
    if not any(thing is made_by_this_rank for thing in young):
        return  # the test has frozen the heap itself
    known = set(map(id, young))
    gc.unfreeze()
    for thing in gc.get_objects():
        if issubclass(type(thing), torch.Tensor) and id(thing) not in known:
            _THAWED[id(thing)] = thing


def tensors_of_the_test() -> list[torch.Tensor]:
    """Those made since the rank started. Other test files' globals must not count."""
    things = gc.get_objects()
    kinds = {kind for kind in set(map(type, things)) if issubclass(kind, torch.Tensor)}
    return [thing for thing in things if type(thing) in kinds and id(thing) not in _THAWED]


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """For passes that read no clock, in which a collection at a chance moment would move memory."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
