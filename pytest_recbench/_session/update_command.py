"""Commands that users can paste."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import pytest

from pytest_recbench._core.markers import name_in_file

# These decide which baseline is meant.
_CARRIED_OPTIONS = {
    "--rootdir": "rootdir",
    "--config-file": "inifilename",
    "--recbench-baselines": "recbench_baselines",
    "--recbench-device": "recbench_device",
    "--recbench-profile": "recbench_profile",
}


def update_command(config: pytest.Config, item: pytest.Item | None = None) -> str:
    """Records the baselines of one test, or of all, from where pytest was started."""
    words = ["pytest", "--benchmark-update-baselines"]
    for flag, key in _CARRIED_OPTIONS.items():
        if value := config.getoption(key, None):
            words.append(f"{flag}={value}")
    if config.getoption("recbench_share_gpus"):
        words.append("--recbench-share-gpus")
    if item is not None:
        file = Path(os.path.relpath(item.path, config.invocation_params.dir))
        words.append(f"{file}::{name_in_file(item)}")
    return shlex.join(words)
