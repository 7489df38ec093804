"""Fixtures for this project's tests. Those in tests/perf/ use none of them, as a user's would."""

import os
import sys

import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402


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
