"""A failure points at the guilty line: in its causes, on the pull request, and in the plots."""

import json

import pytest

from support import HEADER, git

# A line that ends in "+name" exists only after the change, and is the guilty one of that test.
SOURCE = """
import collections, itertools
import numpy as np
import torch._dynamo
from fake_clock import tick

pytestmark = perf_benchmark(world_size=1, warmup=0, steps=5, window=5)

def show(value):
    return value.item()

def test_sync(recbench):
    def step(x):
        show(x.sum())
        show(x.max())  # +sync
    recbench(step, torch.ones(4))

def test_leak(recbench):
    log = []
    def step():
        output = torch.ones(32 * 1024)
        log.append(output)  # +leak
    recbench(step)

def test_host_leak(recbench):
    log = {}
    def step():
        output = np.ones(32 * 1024)
        log[len(log)] = output  # +host_leak
    recbench(step)

def test_garbage(recbench):
    def step():
        cycle = []
        cycle += [cycle, torch.ones(2**19)]  # +garbage
    recbench(step)

def test_clone(recbench):
    def step(x):
        big = [x.clone(), x.clone()]
        more = x[: 2**19].clone()  # +clone
    recbench(step, torch.ones(2**20))

def test_set_up(recbench):
    weights = torch.ones(2**20)
    weights.repeat(3)  # +set_up
    recbench(weights.sum)

@perf_benchmark(world_size=2)
def test_collective(recbench, multi_gpu):
    steps = itertools.count()
    def step(x):
        tick(multi_gpu.rank * setting("BUSY", 0))
        dist.all_reduce(x)
        next(steps) % 4 or dist.all_reduce(x)  # +collective
    recbench(step, torch.zeros(4))

def test_break(recbench):
    @torch.compile(backend="eager")
    def block(x):
        x = x + 1
        torch._dynamo.graph_break()  # +break
        return x * 2
    recbench(block, torch.ones(4))

def test_slow_line(recbench):
    def step():
        tick(10)
        tick(30)  # +slow_line
        tick(20)
    recbench(step, samples=1)

def test_ungated(recbench):
    def step(x):
        x.abs()  # +ungated
        return x
    recbench(step, torch.ones(4))
"""
GUILTY = {
    line.rpartition("# +")[2]: number
    for number, line in enumerate((HEADER + SOURCE).splitlines(), 1)
    if "# +" in line
}
EXPORTS = ("--recbench-export=github-annotations=gh", "--recbench-export=gitlab-code-quality=gl")


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.explains = True
    project.tests("".join(line for line in SOURCE.splitlines(True) if "# +" not in line))
    # The rootdir lies below the root of the repository, from which annotations name files.
    project.write("../.gitignore", "run*\nbaselines\ngh\ngl\n")
    git(project.path.parent, "init", "--initial-branch=main")
    git(project.path.parent, "add", "--all")
    git(project.path.parent, "commit", "--message=Before")
    project.record(launches=1).succeeded()
    return project.tests(SOURCE)


@pytest.fixture(scope="module")
def stored(project):
    return project.run(*EXPORTS)


def first_cause(run, name):
    return run.benchmark(f"test_{name}")["explanation"]["causes"][0]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("sync", "1. host sync Tensor.item: 1 wait a step (none before)"),
        ("leak", "1. leak: grows 128 KB a step"),
        ("host_leak", "1. leak: grows 256"),
        ("garbage", "makes 2 MB a step that only the collector frees"),
        ("clone", "1. operator aten::clone: has made 2 MB that is alive at the peak"),
        ("set_up", "1. operator aten::repeat: has made 12 MB"),
        ("collective", "1. collective c10d::allreduce_: 0.5 calls a step (none before)"),
        ("break", "1. graph break Call to `torch._dynamo.graph_break()`"),
        ("slow_line", "+30 ms a step, 3 calls (2 before), 100% of the change"),
    ],
)
def test_the_first_cause_is_the_guilty_line(stored, name, phrase):
    stored.check(f"test_{name}", "failed", phrase, f"at test_it.py:{GUILTY[name]}")
    assert first_cause(stored, name)["where"] == f"test_it.py:{GUILTY[name]}"


def test_against_a_base_too_and_time_does_not_explain_a_count(project):
    names = ("sync", "leak", "collective")
    chosen = [f"test_it.py::test_{name}" for name in names]
    run = project.run(*chosen, "--recbench-against=HEAD", "--recbench-gate=exact", BUSY=50)
    for name in names:
        assert first_cause(run, name)["where"] == f"test_it.py:{GUILTY[name]}"
    assert "straggler" not in run.output


def test_a_changed_metric_is_shown_though_it_is_not_gated(stored):
    stored.check("test_ungated", "passed")
    assert "operator_calls 1 (was 0)" in stored.output


def test_annotations_name_the_lines_from_the_root_of_the_repository(project, stored):
    path = f"{project.path.name}/test_it.py"
    commands = (project.path / "gh").read_text().splitlines()
    assert (
        f"::error file={path},line={GUILTY['sync']},title=recbench%3A host_syncs regressed "
        "(+100%25)::test_it.py::test_sync: host sync Tensor.item: 1 wait a step"
    ) in "\n".join(commands)
    issues = json.loads((project.path / "gl").read_text())
    assert len({each["fingerprint"] for each in issues}) == len(issues) == len(commands)
    major = [each["location"] for each in issues if each["severity"] == "major"]
    assert {each["path"] for each in major} == {path}
    lines = {each["lines"]["begin"] for each in major}
    assert lines == {number for name, number in GUILTY.items() if name != "ungated"}


def test_a_saved_run_gives_the_same_annotations(project, stored):
    done = project.recbench("report", stored.results_path, "--export=github-annotations=again")
    assert (project.path / "again").read_text() == (project.path / "gh").read_text(), done.stderr
