"""Importing TorchRec, and what to tell a user for whom that fails."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable, Mapping
from importlib import metadata

import pytest

from pytest_recbench._core.markers import uses_fixture

_PACKAGES = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")


@functools.cache
def import_problem() -> str | None:
    try:
        importlib.import_module("torchrec")
    except Exception as error:  # a mismatched FBGEMM raises OSError, AttributeError and others
        return advice(f"{type(error).__name__}: {error}", installed_versions())
    return None


def preload(tests: Iterable[pytest.Item]) -> None:
    """Import once what every forked rank would otherwise import for itself."""
    functions = [item for item in tests if isinstance(item, pytest.Function)]
    for fixture, module in (("sharded_module", "sharding"), ("vbkjt_batch", "batches")):
        if any(uses_fixture(item, fixture) for item in functions) and not import_problem():
            importlib.import_module(f"pytest_recbench.torchrec.{module}")


def installed_versions() -> dict[str, str]:
    return {name: version for name in _PACKAGES if (version := _version(name))}


def advice(error: str, installed: Mapping[str, str]) -> str:
    found = ", ".join(f"{name} {version}" for name, version in installed.items())
    return (
        f"This test needs TorchRec, which does not import: {error}\nInstalled: {found}\n\n"
        + install_lines(installed)
    )


def install_lines(installed: Mapping[str, str]) -> str:
    # FBGEMM 1.N is built for torch 2.(N+5).
    is_2_14 = installed.get("torch", "").startswith("2.14.")
    torch, fbgemm, torchrec = (
        ("2.14.1", "1.9.0", "1.9.2") if is_2_14 else ("2.13.0", "1.8.0", "1.8.0")
    )
    return f"""\
FBGEMM must match torch, and its default build needs an NVIDIA driver. Remove any other build first:
  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu
Without an NVIDIA GPU:
  pip install torch=={torch} fbgemm-gpu-cpu=={fbgemm} tensordict torchmetrics==1.0.3 tqdm pyre-extensions
  pip install --no-deps torchrec=={torchrec}
With one:
  pip install torch=={torch} fbgemm-gpu=={fbgemm} torchrec=={torchrec}"""  # noqa: E501


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
