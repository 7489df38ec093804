"""Tests that bring their own process group or their own examples, and sizes that cannot run."""

import subprocess
import sys

import pytest

GROUPS = """
from torch.distributed import init_process_group

pytestmark = perf_benchmark(warmup=0, steps=1)

def measure(recbench, multi_gpu):
    assert multi_gpu.group is dist.group.WORLD
    assert recbench(dist.all_reduce, torch.ones(4)).collective_calls == 2

def test_unguarded(recbench, multi_gpu):
    dist.init_process_group("gloo")
    measure(recbench, multi_gpu)
    with pytest.raises(ValueError, match="twice"):
        dist.init_process_group("gloo")

def test_imported_by_name(recbench, multi_gpu):
    init_process_group("cpu:gloo,cuda:nccl", "env://", rank=multi_gpu.rank, world_size=2)
    measure(recbench, multi_gpu)
    dist.destroy_process_group()

def test_destroyed_first(recbench, multi_gpu):
    for _ in range(2):
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo")
    measure(recbench, multi_gpu)

def test_own_store(recbench, multi_gpu):
    dist.destroy_process_group()
    path = multi_gpu.shared_path / "own"
    dist.init_process_group("gloo", f"file://{path}", rank=multi_gpu.rank, world_size=2)
    assert path.exists()
    measure(recbench, multi_gpu)

def test_other_backend(recbench):
    dist.init_process_group("nccl")

def test_other_size(recbench):
    dist.init_process_group("gloo", world_size=8)

@perf_benchmark(world_size=[10_000, 10**9])
def test_too_many_ranks():
    pass
"""

EXAMPLES = """
from hypothesis import assume, given, settings, strategies
from fake_clock import tick

@settings(max_examples=15, derandomize=False)
@given(value=strategies.integers())
def test_same_examples(multi_gpu, value):
    assume(value % 3)
    seen = [None, None]
    dist.all_gather_object(seen, value)
    assert seen[0] == seen[1]

@given(value=strategies.integers(7, 7))
def test_one_rank_fails(multi_gpu, value):
    assert multi_gpu.rank == 0, "only here"
    dist.barrier()

@settings(max_examples=20)
@given(size=strategies.integers(1, 3))
def test_measured(recbench, size):
    recbench(tick, size, warmup=0, steps=1)

@given(value=strategies.integers())
def test_ordinary(value):
    assert value < 5
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().tests(GROUPS, "test_groups.py").tests(EXAMPLES)
    return project.run(plugins=["hypothesispytest"])


@pytest.mark.parametrize("test", ["unguarded", "imported_by_name", "destroyed_first", "own_store"])
def test_the_users_own_init_process_group_works(run, test):
    run.check(f"test_{test}", "passed")


def test_another_group_than_the_ranks_have_is_explained(run):
    run.check("test_other_backend", "failed", "backend='nccl'", "of 2 in a gloo group")
    run.check("test_other_size", "failed", "world_size=8", "from the multi_gpu fixture")


@pytest.mark.parametrize("size", [10_000, 10**9])
def test_too_many_ranks_are_refused_with_the_limit(run, size):
    run.check(f"test_too_many_ranks[ws{size}]", "failed", f"{size:,} is over the limit of")


@pytest.mark.parametrize("argument", ["world_size=range(1, 10**30)", "threads=10**9"])
def test_endless_marker_arguments_are_refused(project, argument):
    run = project.tests(f"@perf_benchmark({argument})\ndef test_it(): pass").run()
    assert (run.code, "at most" in run.output) == (pytest.ExitCode.INTERRUPTED, True)


def test_ranks_draw_the_same_examples(run):
    run.check("test_same_examples", "passed")
    run.check("test_one_rank_fails", "failed", "[rank 1] AssertionError: only here", "value=7")
    run.check("test_ordinary", "failed", "value=5")


def test_each_example_is_a_measurement(run):
    for size in (1, 2, 3):
        assert run.benchmark("test_measured", f"size={size}")["metrics"]["latency_p50_ms"] == size


def test_on_another_system_the_types_import_and_distributed_tests_skip(project):
    project.write(
        "like_macos.py",
        """
        import ctypes, os, platform, signal, torch
        del signal.SIGRTMIN, signal.SIGRTMAX, os.sched_getaffinity, os.sched_setaffinity
        del os.sched_setscheduler, os.sched_getscheduler, os.SCHED_BATCH
        platform.system = lambda: "Darwin"
        find = ctypes.CDLL.__getitem__
        ctypes.CDLL.__getitem__ = lambda self, name: find(self, name.replace("prctl", "absent"))
        """,
    )
    project.tests(
        """
        from pytest_recbench import *

        def test_timed(recbench: Recbench): pass
        def test_unit(multi_gpu: MultiGpu): pass
        """
    )
    code = "import like_macos, pytest; pytest.main(['-rs', '-pno:randomly'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=project.path, capture_output=True, text=True, check=True
    )
    assert "2 skipped" in done.stdout
    assert "runs ranks on Linux only" in done.stdout
