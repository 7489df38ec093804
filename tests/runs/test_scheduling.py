"""The user's threads keep their scheduler class, and Gloo's follow the load on the core."""

TESTS = """
import subprocess
from fake_clock import tick
from pytest_recbench._measure import gloo_threads

def classes():
    found = {}
    for task in Path("/proc/self/task").iterdir():
        is_gloos = "gloo" in (task / "comm").read_text()
        found.setdefault(is_gloos, set()).add(os.sched_getscheduler(int(task.name)))
    return found[False], found[True]

def test_free_core(recbench, monkeypatch):
    monkeypatch.setattr(gloo_threads, "_LATE_SECONDS", 60)  # the machine may not be idle
    recbench(tick, 10, warmup=1, steps=1)
    assert classes() == ({os.SCHED_OTHER}, {os.SCHED_BATCH})

def test_busy_core(recbench):
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
    seen = []
    recbench(lambda: seen.append(classes()) or tick(60), warmup=1, steps=100)
    assert seen.count(({os.SCHED_OTHER}, {os.SCHED_OTHER})) >= 50
"""


def test_gloos_threads_give_way_only_on_a_free_core(project):
    run = project.tests(TESTS).run()
    run.check("test_free_core", "passed")
    run.check("test_busy_core", "passed")
