"""The soak of the commands, at each of their writes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak_commands.py"


@pytest.mark.parametrize(
    "command",
    [
        "mv test_a.py::test_one test_b.py",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("prune", "accept", "resolve")),
    ],
)
def test_an_interrupted_command_loses_nothing_and_can_be_repeated(command):
    arguments = [sys.executable, SOAK, "2", "0", command]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.match(r"\d+", done.stdout)[0]) > 20
