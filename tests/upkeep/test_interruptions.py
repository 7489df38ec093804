"""The soak of the commands, at each of their writes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak_commands.py"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["prune", "mv", "accept", "resolve"])
def test_an_interrupted_command_loses_nothing_and_can_be_repeated(command):
    arguments = [sys.executable, SOAK, "2", "0", command]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.match(r"\d+", done.stdout)[0]) > 20
