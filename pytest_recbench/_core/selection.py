"""What the command line selects."""

from __future__ import annotations

import os
from pathlib import Path

import pytest


def selected_paths(config: pytest.Config) -> list[Path]:
    """The files and folders that were asked for whole, and not as `file::test`."""
    start = config.invocation_params.dir
    paths = (Path(os.path.normpath(start / each)) for each in config.args if "::" not in each)
    return [path for path in paths if path.exists()]
