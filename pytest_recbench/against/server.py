"""The base's pytest: it collects the base's tests, and lends its keeper to the real run."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_recbench.against.collector import BaseCollector
from pytest_recbench.against.isolation import Trees, isolate
from pytest_recbench.launch import linux
from pytest_recbench.launch.link import Link


def main(handover_path: str) -> NoReturn:
    handover = json.loads(Path(handover_path).read_text())
    linux.die_with_parent(handover["owner"])
    if handover["trees"]:
        isolate(Trees.load(handover["trees"]))
    sys.argv[1:] = handover["args"]
    plugins: list[Any] = [*handover["plugins"], BaseCollector(handover, Link(handover["link"]))]
    pytest.main(handover["args"], plugins=plugins)
    sys.stdout.flush()
    os._exit(1)
