"""How often stored timings cry wolf, and what they catch, in separate pytest runs.

Each round records a baseline. Once all have, each is checked with every planted slowdown, so that
minutes of the machine's drift lie between a recording and its checks.

Usage: false_alarms.py [rounds] [checks of unchanged code in a round]
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

TEST = """
import os, time
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(8)]
FACTOR = float(os.environ["FACTOR"])

def test_it(recbench, sharded_module, vbkjt_batch):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "table_wise")

    def step(batch):
        started = time.perf_counter()
        model(batch).wait()
        end = started + (time.perf_counter() - started) * FACTOR
        while time.perf_counter() < end:
            pass

    recbench(step, vbkjt_batch(TABLES, pooling=20, variable=False))
"""


def run(folder, round_number, factor, *args):
    command = [sys.executable, "-m", "pytest", "-q", "--recbench-json=results.json", *args]
    command.append(f"--recbench-baselines=round{round_number}")
    environment = {**os.environ, "FACTOR": str(factor)}
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    (benchmark,) = json.loads((folder / "results.json").read_text())["benchmarks"]
    return benchmark


def study(folder, rounds=10, unchanged=5):
    (folder / "test_it.py").write_text(TEST)
    for number in range(rounds):
        run(folder, number, 1, "--benchmark-update-baselines")
    results = defaultdict(list)
    for factor in [1] * unchanged + [1.5, 4]:
        results[factor] += [run(folder, number, factor) for number in range(rounds)]
    for alarm in (each for each in results[1] if each["verdict"] == "regressed"):
        print("false alarm:", [check for check in alarm["checks"] if check["verdict"] != "pass"])
    for factor, found in results.items():
        verdicts = dict(Counter(each["verdict"] for each in found))
        launches = sum(each["launches"] for each in found) / len(found)
        memories = len({each["metrics"]["memory_total_mb"] for each in found})
        print(
            f"x{factor}: {verdicts}, {launches:.1f} launches a check, {memories} memory figure(s)"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        study(Path(name), *map(int, sys.argv[1:]))
