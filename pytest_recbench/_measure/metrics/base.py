"""What the file of a counted metric implements."""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar, Protocol


class Add(Protocol):
    def __call__(self, metric: str, amount: float) -> None:
        """Add to this rank's figure for the step that is running."""


class Watcher:
    """Counts while untimed steps run. Override one method or both, and call `self.add`.

    A metric's figure is the mean of what was added in a step.
    """

    metrics: ClassVar[tuple[str, ...]]  # the names that it adds to, as registered in METRICS

    def __init__(self, add: Add) -> None:
        self.add = add

    def around_step(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def after_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """`operator` is an overload, such as `torch.ops.aten.add.Tensor`."""
