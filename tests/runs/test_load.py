"""What the probes make of real load: the test's own children, and a stranger on its core."""

import subprocess
import sys

TESTS = """
import subprocess

pytestmark = perf_benchmark(world_size=1, warmup=0, window=0)
SPIN = "import time\\nwhile time.process_time() < 0.15: pass"

def test_child(recbench):
    recbench(lambda: subprocess.run([sys.executable, "-S", "-c", SPIN]), steps=6)

def test_sleep(recbench):
    Path("core").write_text(str(min(os.sched_getaffinity(0))))
    while not Path("spinning").exists():
        time.sleep(0.01)
    recbench(time.sleep, 0.2, steps=5)
"""
STRANGER = """
import os, pathlib, time
while not (core := pathlib.Path("core")).exists() or not core.read_text():
    time.sleep(0.01)
os.sched_setaffinity(0, [int(core.read_text())])
pathlib.Path("spinning").touch()
while True:
    pass
"""


def test_a_child_is_no_stranger_and_a_sleeping_step_hardly_waits_for_its_core(project):
    project.tests(TESTS)
    with subprocess.Popen([sys.executable, "-c", STRANGER], cwd=project.path) as stranger:
        try:
            run = project.run().succeeded()
        finally:
            stranger.kill()
    child, sleep = (
        run.benchmark(test)["detail"]["series"]["machines"][0]
        for test in ("test_child", "test_sleep")
    )
    # Whatever else runs here, the child's own 150 ms of each step are not among the others'.
    assert child["others_share"] < 1 - 100 / child["mean_step_ms"]
    assert sleep["others_share"] > 0.5
    assert sleep["waited_ms"] < 0.5 * sleep["mean_step_ms"]
