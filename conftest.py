"""Fixtures for this project's tests. Those in tests/perf/ use none of them, as a user's would."""

import os
import sys

import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402

# Left to `make test-all`, so that CI stays well under 15 minutes on two cores.
SLOW = (
    "test_two_updates_and_their_workers_lose_no_entry",
    "test_doctor_runs_ranks",
    "test_exact_metrics_of_a_training_step_repeat",
    "test_jit_in_a_pipeline[compile]",
    "test_workers_that_collected_different_tests_get_an_error[none-at-all]",
    "test_an_editable_install_in_an_environment_inside_the_work_tree[finder-spawn]",
    "test_xdist[loadscope]",
    "test_xdist[loadfile]",
    "test_xdist[worksteal]",
    "test_the_pull_request_gate[slow-*",
    "test_the_gitlab_gate[good",
    "test_resharding[table_wise-power_law]",
    "test_resharding[column_wise-power_law]",
    "test_three_dots",
    "test_a_debugger_opens_in_the_rank[spawn]",
)


def pytest_itemcollected(item):
    if item.name.startswith(SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    # Each xdist worker gets cores of its own, or its ranks would wait for the others' leases.
    if (worker := getattr(config, "workerinput", None)) and sys.platform == "linux":
        cpus = sorted(os.sched_getaffinity(0))
        share = cpus[int(worker["workerid"][2:]) :: worker["workercount"]]
        os.sched_setaffinity(0, share or cpus)


@pytest.fixture
def all_cpus():
    """For a test that is about cores."""
    share = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()) | share)
    yield
    os.sched_setaffinity(0, share)


@pytest.fixture
def project(tmp_path):
    """An empty user's project, in which real pytest runs take place."""
    return Project(tmp_path / "project")


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """Makes projects whose runs several tests look at, since each run costs an import of torch."""
    return lambda: Project(tmp_path_factory.mktemp("run") / "project")
