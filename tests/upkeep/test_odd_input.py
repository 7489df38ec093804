"""Odd names, marks, paths and files: nothing is lost, and the reports agree with pytest."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

HEAD = """
from fake_clock import tick

pytestmark = perf_benchmark(world_size=1, warmup=0, steps=2)
"""
PLAIN = HEAD + "def test_it(): tick(1)"


@pytest.fixture(scope="module")
def results(new_project):
    return new_project().tests(PLAIN).run().succeeded().results_path


def test_ids_and_names_get_entries_of_their_own_and_valid_files(project):
    project.tests(
        HEAD
        + """
@pytest.mark.parametrize("id", ["a]#b", "a"])
def test_id(id): tick(1)

def test_names(recbench):
    for name in ("\\x1b", "\\udc80", "\\ud800", "\\ufffe"):
        recbench(tick, 1, name=name)
        recbench.record(f"own{name}", 1)
"""
    )
    reports = ["--recbench-markdown=r.md", "--recbench-html=r.html"]
    project.record(launches=1).succeeded()
    assert len(project.baseline("timing")) == len(project.baseline("exact")) == 6
    run = project.run("--recbench-require=timing,exact", "-n1", *reports, plugins=["xdist"])
    assert {each["verdict"] for each in run.succeeded().results["benchmarks"]} == {"pass"}
    assert run.cases["test_names"].properties["recbench[\\udc80].own\\udc80"] == "1.0"
    assert project.recbench("report", run.results_path, "--junit=r.xml").returncode == 0
    assert len(ElementTree.parse(project.path / "r.xml").findall("testcase")) == 3
    assert "Nothing to prune" in project.recbench("prune", "--remove").stdout


@pytest.mark.parametrize("mode", ["stored", "against"])
def test_another_kind_or_direction_of_an_own_metric_is_a_change(project, mode):
    source = (
        HEAD
        + """
@pytest.mark.parametrize("case", range(4))
def test_it(recbench, case):
    recbench(tick, 1)
    kind, better = {}[case]
    recbench.record("loss", {}, kind=kind, better=better)
"""
    )
    before = [("exact", "lower"), ("timing", "lower")] * 2
    after = [("timing", "lower"), ("exact", "lower"), ("exact", "higher"), ("timing", "higher")]
    project.tests(source.format(before, 1))
    project.record(launches=1) if mode == "stored" else project.commit()
    project.tests(source.format(after, 9))
    run = project.run("--recbench-gate=exact" if mode == "stored" else "--recbench-against=HEAD")
    for case, (kind, better) in enumerate(after):
        run.check(f"test_it[{case}]", "failed", f"now has kind={kind!r} and better={better!r}")
        assert run.benchmark(f"test_it[{case}]")["verdict"] == "changed"
    if mode == "stored":
        project.record(launches=1).succeeded()
        assert project.run().results["headline"] == "passed"


@pytest.mark.parametrize("strict", [False, True])
def test_the_reports_agree_with_pytest_on_an_xfail_mark(project, strict):
    project.tests(
        HEAD
        + f"""
@pytest.mark.xfail(strict={strict})
@perf_benchmark(max_latency_ms=5)
@pytest.mark.parametrize("ms", [1, 50])
def test_it(ms): tick(ms)
"""
    )
    run = project.run()
    run.check("test_it[50]", "xfailed")
    run.check("test_it[1]", "failed" if strict else "passed")
    assert run.benchmark("test_it[50]")["failed"] is False
    headline = run.results["headline"]
    assert (run.code, headline.startswith("failed"), "1 xfailed" in headline) == (strict, strict, 1)
    project.recbench("report", run.results_path, "--junit=r.xml")
    suite = ElementTree.parse(project.path / "r.xml").getroot()
    assert (suite.get("failures"), suite.get("skipped")) == (str(int(strict)), "1")


@pytest.mark.parametrize(("name", "refused"), [("../out/r.json", True), ("out/r.json", False)])
def test_a_path_that_moves_the_rootdir_is_named(project, name, refused):
    project.write("test_it.py", "def test_it(): ...")
    project.write(name, "{}")
    project.write("../pytest.ini", "[pytest]")
    run = project.run("--recbench-json", name)
    assert (run.code, f"Write --recbench-json={name}" in run.output) == (4 * refused, refused)


def test_a_huge_results_file_is_refused_with_the_limit(project):
    os.truncate(project.write("huge.json", ""), 3 * 2**30)
    done = project.recbench("report", "huge.json")
    assert (done.returncode, "3,072 MB, and the limit is 256 MB" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["report"], 0),
        (["report", "--markdown=/dev/stdout"], 0),
        (["compare", "--gate=exact", "--require=timing", "R"], 1),
    ],
)
def test_a_reader_that_has_left_changes_nothing(results, args, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [Path(sys.executable).with_name("recbench"), *args, "R"]
    command = [results if word == "R" else word for word in command]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")


@pytest.mark.parametrize("folder", ["a-file", "a-file/locks"])
def test_an_unusable_lock_folder_is_named_and_the_results_are_written(
    project, results, monkeypatch, folder
):
    project.tests(PLAIN).write("a-file", "")
    monkeypatch.setenv("RECBENCH_LOCK_DIR", str(project.path / folder))
    run = project.run()
    assert "RECBENCH_LOCK_DIR" in run.results["not_measured"][0]["reason"]
    done = project.recbench("accept", results)
    assert (run.code, done.returncode, "Traceback" in run.output + done.stderr) == (1, 2, False)
    assert "RECBENCH_LOCK_DIR" in done.stderr


def test_exports_without_qps_and_with_parameters(project):
    project.tests(
        HEAD
        + """
@perf_benchmark(world_size=[1])
@pytest.mark.parametrize("x", [3, torch.float16, int], ids=["three", "half", "int"])
def test_it(x): tick(1)

def test_other(): tick(1)
"""
    )
    formats = ("pytest-benchmark", "github-action-benchmark-bigger")
    project.run(*(f"--recbench-export={name}={name}.json" for name in formats)).succeeded()
    exported, bigger = (json.loads((project.path / f"{n}.json").read_text()) for n in formats)
    assert [entry["value"] for entry in bigger] == [0]
    by_name = {each["param"]: each["params"] for each in exported["benchmarks"]}
    assert [params for name, params in by_name.items() if "three" in str(name)] == [
        {"world_size": 1, "x": 3}
    ]
    command = [sys.executable, "-m", "pytest_benchmark", "compare", "--group-by=param:x"]
    shown = subprocess.check_output([*command, "./pytest-benchmark.json"], cwd=project.path)
    for group in (b"x=3", b"x=torch.float16", b"x=int", b"x=None"):
        assert b"benchmark '" + group + b"': 1 tests" in shown
