"""The operators that read a tensor's data on the host, and so wait for a GPU."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from pytest_recbench._measure import torch_internals
from pytest_recbench._measure.call_sites import call_text, caller
from pytest_recbench._measure.operators import tensors_in

_MASKS = (torch.bool, torch.uint8)
_WRITES_BY_INDEX = ("aten::index_put", "aten::index_put_", "aten::_index_put_impl_")
# They wait on CUDA, though torch gives them neither of the two tags.
_UNTAGGED = (
    "aten::is_nonzero",
    "aten::item",
    "aten::_linalg_check_errors",
    "aten::_to_sparse",
    "aten::_unique",
    "aten::_coalesce",
)
_ONE_HOT_WITH_CLASSES = re.compile(r"[\w.]*one_hot\(.*,\s*(num_classes\s*=\s*)?\w", re.DOTALL)


def read_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors whose data the host needs. Empty for nearly all operators."""
    name = _name_if_it_may_wait(operator)
    if name is None:
        return []
    if name == "aten::index" or name in _WRITES_BY_INDEX:
        masks = [index for index in tensors_in(args[1]) if index.dtype in _MASKS]
        # `x[mask] = 0` becomes masked_fill.
        is_fill = name != "aten::index" and args[2].numel() == 1 and not any(args[3:4])
        return [] if is_fill and len(tensors_in(args[1])) == 1 else masks
    if name == "aten::repeat_interleave" and kwargs.get("output_size") is not None:
        return []
    if name == "aten::_local_scalar_dense" and _is_a_check_on_cpu_alone(args[0]):
        return []
    return tensors_in(args)


@functools.cache
def _name_if_it_may_wait(operator: Any) -> str | None:
    name = torch_internals.operator_name(operator)
    tags = set(getattr(operator, "tags", ()))
    is_tagged = tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return name if is_tagged or name in _UNTAGGED or name in _WRITES_BY_INDEX else None


def _is_a_check_on_cpu_alone(tensor: torch.Tensor) -> bool:
    """Given the number of classes, one_hot checks its indices on a CPU, and not on a GPU."""
    return tensor.is_cpu and bool(_ONE_HOT_WITH_CLASSES.match(call_text(caller())))
