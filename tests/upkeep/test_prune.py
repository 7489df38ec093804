"""`recbench prune --remove` removes only what it knows to be stale."""

import pytest

ENDS = {
    "ctrl-c": "raise KeyboardInterrupt",
    "sys.exit": "import sys; sys.exit(0)",
    "pytest.exit": "import pytest; pytest.exit('enough', returncode=0)",
    "error": "import nowhere",
}


@pytest.mark.parametrize(
    ("file", "end"),
    [
        *(("sub/test_b.py", end) for end in ENDS),
        ("conftest.py", "sys.exit"),
        ("conftest.py", "ctrl-c"),
        ("sub/conftest.py", "sys.exit"),
        ("sub/conftest.py", "error"),
    ],
)
def test_a_collection_that_ends_badly_removes_nothing(project, file, end):
    for name in ("sub/test_a.py", "sub/test_b.py", "test_c.py"):
        project.benchmarks(name, "test_live")
    project.store("test_gone.py", {"test_stale": 1})
    project.write(file, ENDS[end])
    before = project.stored()
    done = project.recbench("prune", "--remove")
    assert project.stored() == before
    assert done.returncode in (1, 2, 130)
    said = (done.stdout + done.stderr).lower()
    assert any(x in said for x in ("nothing was changed", "nothing was removed", ": interrupted"))


def test_options_that_narrow_the_collection_cost_no_entry(project):
    for name in ("test_a.py", "test_b.py"):
        project.benchmarks(name, "test_one", "test_two")
    project.store("test_b.py", dict.fromkeys(["test_one#x", "test_two@ws4#y", "test_stale"], 1))
    project.write(".pytest_cache/v/cache/lastfailed", '{"test_a.py::test_one": true}')
    done = project.recbench("prune", "--remove", "--lf", "--ignore=test_b.py", "-k", "nothing")
    assert (done.returncode, "Removed 2 entries" in done.stdout) == (0, True), done
    assert project.keys("test_a.py") == ["test_one", "test_two"]
    assert project.keys("test_b.py") == ["test_one#x", "test_two@ws4#y"]
