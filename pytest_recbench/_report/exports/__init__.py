"""One file for each format of `--recbench-export`, named as the format with `_` for `-`.

Each has `render(outcomes, problems) -> str`. Every pytest run lists them, and imports none.
"""

from __future__ import annotations

import functools
from pathlib import Path


@functools.cache
def names() -> list[str]:
    files = Path(__file__).parent.glob("[!_]*.py")
    return sorted(file.stem.replace("_", "-") for file in files)
