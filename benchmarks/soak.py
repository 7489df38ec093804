"""Seeded random faults on random ranks at random stages, during an update.

Then soak_commands.py interrupts the commands that rewrite baselines.
Usage: soak.py [launches] [seed] [fork|spawn]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import psutil
from soak_commands import soak_commands

TIMEOUT_SECONDS = 2
REPORT_SECONDS = 5
FAULTS = {
    "raise": "[rank {rank}] ValueError: planted",
    "exit": "rank {rank} exited with status 3",
    "segfault": "rank {rank} was killed by signal SIGSEGV",
    "kill": "rank {rank} was killed by signal SIGKILL",
    "hang": "Timeout",
}
# Steps 1 to 7 are the exact pass, then come 3 of warm-up and 10 timed ones.
STAGES = ("setup", "body", 1, 4, 6, 9, 15, "after", "teardown")

TESTS = f"""
import ctypes, itertools, json, os, pathlib, signal, time
import pytest, torch, torch.distributed as dist

PLAN = json.loads(pathlib.Path("plan.json").read_text())

def planted_hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3600)

@pytest.fixture
def reach(multi_gpu, case):
    fault, rank, stage = PLAN[case]

    def reach(here):
        if (here, multi_gpu.rank) == (stage, rank) and "FAULTS" in os.environ:
            pathlib.Path(f"times/{{case}}").write_text(str(time.time()))
            if fault == "raise":
                raise ValueError("planted")
            {{
                "exit": lambda: os._exit(3),
                "segfault": lambda: ctypes.string_at(0),
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": planted_hang,
            }}[fault]()
        dist.all_reduce(torch.ones(1))

    reach("setup")
    yield reach
    reach("teardown")

@pytest.mark.perf_benchmark(device="cpu", warmup=3, steps=10, timeout={TIMEOUT_SECONDS})
@pytest.mark.parametrize("case", range(len(PLAN)))
def test_it(recbench, reach, case):
    reach("body")
    steps = itertools.count(1)
    recbench(lambda: reach(next(steps)))
    reach("after")
"""

CONFTEST = """
import json, pathlib, time, psutil

def pytest_runtest_logfinish():
    us = psutil.Process()
    family = us.children(recursive=True)
    descriptors = sum(process.num_fds() for process in [us, *family])
    with open("counts.jsonl", "a") as log:
        print(json.dumps([time.time(), len(family), descriptors]), file=log)
"""


def update(folder, *args, **env):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "recbench", "-p", "no:cacheprovider"]
    command += ["--benchmark-update-baselines", "--recbench-record-launches=1"]
    command += ["--junitxml=junit.xml", f"--basetemp={folder}/basetemp", *args]
    marks = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "SOAK": str(folder), "TMPDIR": f"{folder}/tmp"}
    (folder / "counts.jsonl").unlink(missing_ok=True)
    environment = {**os.environ, **marks, **env}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=3600)


def baselines(folder):
    return {path: path.read_bytes() for path in folder.glob("baselines/*/*")}


def wrong_reports(folder, plan, ends):
    wrong, slowest = [], 0.0
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    for number, (case, (fault, rank, stage), end) in enumerate(zip(cases, plan, ends, strict=True)):
        text = "".join(f"{each.get('message')}{each.text}" for each in case)
        delay = end - float((folder / "times" / str(number)).read_text())
        is_right = FAULTS[fault].format(rank=rank) in text
        if fault == "hang":
            stack = text.partition(f"Stack of rank {rank}")[2].partition("Stack of rank")[0]
            is_right &= "planted_hang" in stack
        slowest = max(slowest, delay)
        if not is_right or delay > REPORT_SECONDS + (TIMEOUT_SECONDS if fault == "hang" else 0):
            wrong.append(f"{fault} on rank {rank} at {stage}, after {delay:.1f} s: {text[:400]}")
    return wrong, slowest


def orphans(folder):
    processes = psutil.process_iter(["environ"])
    return [each for each in processes if (each.info["environ"] or {}).get("SOAK") == str(folder)]


def soak(folder, launches="200", seed="0", start="fork"):
    rng = random.Random(int(seed))
    plan = [
        (rng.choice(list(FAULTS)), rng.randrange(2), rng.choice(STAGES))
        for _ in range(int(launches))
    ]
    for name in ("tmp", "times"):
        (folder / name).mkdir()
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "test_it.py").write_text(TESTS)
    (folder / "conftest.py").write_text(CONFTEST)
    update(folder).check_returncode()
    recorded = baselines(folder)
    update(folder, f"--recbench-start={start}", FAULTS="1")

    counts = map(json.loads, (folder / "counts.jsonl").read_text().splitlines())
    ends, processes, descriptors = zip(*counts, strict=True)
    wrong, slowest = wrong_reports(folder, plan, ends)
    files = [path for name in ("tmp", "basetemp") for path in (folder / name).rglob("*")]
    problems = {
        "wrong reports": len(wrong),
        "processes beside the fork server after a test": max(processes) - 1,
        "orphans": len(orphans(folder)),
        "leaked descriptors": max(descriptors) - descriptors[0],
        "leaked files": sum(path.is_file() for path in files),
        "damaged baseline files": len(set(baselines(folder).items()) ^ set(recorded.items())),
    }
    print(*wrong, sep="\n")
    print(
        f"{len(plan) - len(wrong)} of {len(plan)} reports right; the slowest took {slowest:.1f} s"
    )
    print(*(f"{name}: {count}" for name, count in problems.items()), sep="\n")
    return any(problems.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        has_failed = soak(Path(name), *sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        sys.exit(soak_commands(Path(name), "50", *sys.argv[2:3]) or has_failed)
