"""How often the gate cries wolf, and what it catches: real pytest runs on planted changes.

It keeps its state in FOLDER, and goes on from there when it is started again.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

TEST = """
import os, time
import pytest, torch, torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
import plant

TABLES = [EmbeddingBagConfig(20_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(8)]

def test_start(recbench):
    recbench.record("started", 1)  # takes the time of the base's imports

@pytest.mark.parametrize("check", range(int(os.environ["CHECKS"])))
def test_step(recbench, sharded_module, vbkjt_batch, check):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "table_wise")
    held = torch.ones(int(plant.EXTRA_MB * 2**20), dtype=torch.uint8)

    def step(batch):
        started = time.perf_counter()
        model(batch).wait()
        if plant.EXTRA_COLLECTIVE:
            dist.all_reduce(torch.ones(1))
        end = started + (time.perf_counter() - started) * plant.FACTOR
        while time.perf_counter() < end:
            pass

    recbench(step, vbkjt_batch(TABLES, pooling=20, variable=False))
"""

# Bursts and pauses of 20 ms to 2 s. A burst computes, and sweeps memory that outgrows the caches.
LOAD = """
import os, random, time
parent, data = os.getppid(), bytearray(32 << 20)
while os.getppid() == parent:
    end = time.monotonic() + 0.02 * 100 ** random.random()
    while time.monotonic() < end:
        sum(range(50_000)), bytes(data[: 8 << 20])
    time.sleep(0.02 * 100 ** random.random())
"""

UNCHANGED = {"FACTOR": 1, "EXTRA_COLLECTIVE": False, "EXTRA_MB": 0}
RECORDINGS = 3
MODES = {
    "exact": ["--recbench-gate=exact"],
    "stored": [],
    "against": ["--recbench-against=HEAD"],
    "against at 2%": ["--recbench-against=HEAD", "--recbench-tolerance=2%"],
}


class Scenario(NamedTuple):
    mode: str
    load: str
    change: str
    checks: int

    @property
    def name(self):
        return f"{self.mode}, {self.load}, {self.change}"


SCENARIOS = [
    *(
        Scenario(mode, load, change, 100 if change == "unchanged" else 30)
        for mode, load, slower in [
            ("stored", "idle", "+50%"),
            ("stored", "busy", "+200%"),
            ("against", "idle", "+10%"),
            ("against", "busy", "+20%"),
            ("against at 2%", "idle", "+5%"),
        ]
        for change in ("unchanged", slower)
    ),
    *(
        Scenario("exact", load, change, 30)
        for load in ("idle", "busy")
        for change in ("one more collective", "5% more memory")
    ),
]


class Study:
    def __init__(self, folder, checks_per_run, pytest_args):
        self.project = folder / "project"
        self.log = folder / "log.jsonl"
        self.checks_per_run = checks_per_run
        self.pytest_args = pytest_args

    def rows(self):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [json.loads(line) for line in lines]

    def advance(self, scenarios):
        """One pytest run. False once there is nothing left to do."""
        if not (self.project / ".git").exists():
            self.create_project()
        rows = self.rows()
        done = Counter(row["scenario"] for row in rows)
        # The scenario that lags most, so that each meets all of the machine's moods.
        scenario = min(scenarios, key=lambda each: done[each.name] / each.checks)
        if done[scenario.name] >= scenario.checks:
            return False
        run = len({row["run"] for row in rows if row["scenario"] == scenario.name})
        if scenario.mode in ("stored", "exact") and (recorded := done["recording"]) < (
            RECORDINGS * self.checks_per_run
        ):
            number = recorded // self.checks_per_run
            self._run("recording", number, UNCHANGED, "--benchmark-update-baselines")
            return True
        with busy() if scenario.load == "busy" else contextlib.nullcontext():
            self._run(scenario.name, run, self._plant(scenario.change, rows), *MODES[scenario.mode])
        return True

    def _plant(self, change, rows):
        if change == "one more collective":
            return UNCHANGED | {"EXTRA_COLLECTIVE": True}
        if change == "5% more memory":
            recording = next(row for row in rows if row["scenario"] == "recording")
            return UNCHANGED | {"EXTRA_MB": 0.05 * recording["metrics"]["memory_peak_mb"]}
        return UNCHANGED | ({"FACTOR": 1 + int(change[:-1]) / 100} if "%" in change else {})

    def _write_plant(self, plant):
        text = "".join(f"{name} = {value!r}\n" for name, value in plant.items())
        (self.project / "plant.py").write_text(text)

    def create_project(self):
        self.project.mkdir(parents=True, exist_ok=True)
        (self.project / "test_step.py").write_text(TEST)
        (self.project / "pytest.ini").write_text("[pytest]\n")
        self._write_plant(UNCHANGED)
        git = ["git", "-c", "user.name=study", "-c", "user.email=study@example.invalid"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Base"]):
            subprocess.run([*git, *command], cwd=self.project, check=True)

    def _run(self, name, run, plant, *args):
        self._write_plant(plant)
        results, junit = self.log.with_name("results.json"), self.log.with_name("junit.xml")
        results.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", *args]
        command += [f"--recbench-json={results}", f"--junitxml={junit}", *self.pytest_args]
        command += [f"--recbench-baselines={self.log.with_name(f'baselines{run % RECORDINGS}')}"]
        environment = {**os.environ, "CHECKS": str(self.checks_per_run)}
        done = subprocess.run(
            command, cwd=self.project, env=environment, capture_output=True, text=True, check=False
        )
        found = json.loads(results.read_text())["benchmarks"] if results.exists() else []
        if len(found) != self.checks_per_run + 1:
            sys.exit(f"a run of {name!r} gave no figures:\n{done.stdout}{done.stderr}")
        cases = ElementTree.parse(junit).iter("testcase")
        seconds = {case.get("name"): float(case.get("time")) for case in cases}
        lines = [
            json.dumps(
                {"scenario": name, "run": run, "seconds": seconds[each["id"].partition("::")[2]]}
                | {key: each[key] for key in ("verdict", "launches", "metrics", "checks")}
                | {"by_launch": each["by_launch"], **each["detail"]["series"]}
            )
            for each in found
            if "test_step[" in each["id"]
        ]
        with self.log.open("a") as file:
            file.write("\n".join(lines) + "\n")

    def report(self):
        rows = self.rows()
        print("| scenario | checks | runs | regressed | inconclusive | launches | seconds |")
        print("| --- | --- | --- | --- | --- | --- | --- |")
        for scenario in SCENARIOS:
            if own := [row for row in rows if row["scenario"] == scenario.name]:
                verdicts = Counter(row["verdict"] for row in own)
                cells = [scenario.name, len(own), len({row["run"] for row in own})]
                cells += [verdicts["regressed"], verdicts["inconclusive"]]
                cells += [statistics.median(row["launches"] for row in own)]
                cells += [round(statistics.median(row["seconds"] for row in own), 1)]
                print(f"| {' | '.join(map(str, cells))} |")
        for load in ("idle", "busy"):
            own = [row for row in rows if row["scenario"].endswith(f"{load}, unchanged")]
            alarms = sum(
                any(c["kind"] == "exact" and c["verdict"] != "pass" for c in row["checks"])
                for row in own
            )
            print(f"exact metrics, {load}: {alarms} did not pass in {len(own)} unchanged checks")


@contextlib.contextmanager
def busy():
    loads = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for load in loads:
            load.kill()
            load.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--only", default="", help="a regular expression for the scenarios")
    parser.add_argument("--checks-per-run", type=int, default=1, help="keep it the same in a study")
    parser.add_argument("--runs", type=int, default=10**6, help="stop after this many pytest runs")
    options, pytest_args = parser.parse_known_args()
    scenarios = [each for each in SCENARIOS if re.search(options.only, each.name)]
    if not scenarios:
        parser.error(f"no scenario matches {options.only!r}")
    study = Study(options.folder.resolve(), options.checks_per_run, pytest_args)
    for _ in range(options.runs):
        if not study.advance(scenarios):
            print("The study is complete.")
            break
    study.report()


if __name__ == "__main__":
    main()
