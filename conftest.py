"""Fixtures for this project's tests. Those in tests/perf/ use none of them, as a user's would."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402


def pytest_configure(config):
    # No test here needs a core to itself, so xdist's workers need not wait for each other's leases.
    if hasattr(config, "workerinput") and not Path("/proc/driver/nvidia").exists():
        os.environ["RECBENCH_LOCK_DIR"] = str(Path(config.option.basetemp).with_suffix(".locks"))


@pytest.fixture
def project(tmp_path):
    """An empty user's project, in which real pytest runs take place."""
    return Project(tmp_path / "project")


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """Makes projects whose runs several tests look at, since each run costs an import of torch."""
    return lambda: Project(tmp_path_factory.mktemp("run") / "project")
