"""The CI recipes' own commands, in clones that are made as the services make them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import git, tool

RECIPES = Path(__file__).parents[2] / "docs" / "ci"
TEST = """
from fake_clock import tick
from model import MS

@perf_benchmark(world_size=1, warmup=0, steps=2)
def test_it():
    tick(MS)
"""
# Answers as GitHub's API does, through the workflow's own jq filters, and logs what is posted.
GH = """#!/bin/bash
case "$*" in
  *--jq*) [[ "$*" == */pulls* ]] && file=pulls || file=comments; jq -r "${@: -1}" "$file.json" ;;
  *) echo "$*" > posted; cat comment.md >> posted ;;
esac
"""


def test_actionlint_accepts_the_workflows():
    tool("shellcheck")  # actionlint hands it the scripts
    command = [tool("actionlint"), *map(str, RECIPES.glob("github-*.yml"))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, len(command)) == (0, 5), done.stdout


def shell(folder, script, **env):
    path = os.pathsep.join(
        [str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    env = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": "summary.md", **env}
    env["PYTEST_ADDOPTS"] = "-p no:randomly -p no:benchmark -p no:pytest_cov --recbench-no-explain"
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def run_job(recipe, job, folder, **env):
    """Whether it passed. This environment stands in for the step that installs one."""
    passed = True
    for step in yaml.safe_load((RECIPES / recipe).read_text())["jobs"][job]["steps"]:
        if "run" in step and step["name"] != "Install" and (passed or "if" in step):
            assert "${{" not in step["run"], "an expression in a script can inject commands"
            done = shell(folder, step["run"], **dict.fromkeys(step.get("env", {}), "") | env)
            print(done.stdout, done.stderr)
            passed &= done.returncode == 0
    return passed


@pytest.fixture(scope="module")
def origin(new_project):
    project = new_project().tests(TEST)
    project.write("model.py", "MS = 10")
    project.commit()
    for branch, text in (("good", "MS = 10  # tidied"), ("slow", "MS = 30")):
        git(project.path, "checkout", "-b", branch, "main")
        project.write("model.py", text)
        project.commit()
        git(project.path, "checkout", "-b", f"merge-{branch}", "main")
        git(project.path, "merge", "--no-ff", branch)
    git(project.path, "checkout", "main")
    return project.path


def clone(origin, folder, branch, *options):
    git(origin, "clone", *options, f"--branch={branch}", origin.as_uri(), folder)
    return folder


@pytest.mark.parametrize(
    ("branch", "accept", "headline"),
    [
        ("good", "", "passed"),
        ("slow", "", "failed"),
        pytest.param("slow", "*", "passed, with accepted changes", marks=pytest.mark.slow),
    ],
)
def test_the_pull_request_gate(origin, tmp_path, branch, accept, headline):
    folder = clone(origin, tmp_path / "job", f"merge-{branch}", "--depth=2")
    assert run_job("github-pr.yml", "gate", folder, ACCEPT=accept) == (headline != "failed")
    assert f"recbench: {headline}\n" in (folder / "summary.md").read_text()
    assert (folder / "perf" / "report.html").exists()


@pytest.mark.parametrize(
    ("branch", "status"), [pytest.param("good", 0, marks=pytest.mark.slow), ("slow", 1)]
)
def test_the_gitlab_gate(origin, tmp_path, branch, status):
    folder = clone(origin, tmp_path / "job", branch)
    job = yaml.safe_load((RECIPES / "gitlab-ci.yml").read_text())["perf"]
    base = git(origin, "rev-parse", "main").strip()
    env = {"CI_MERGE_REQUEST_DIFF_BASE_SHA": base, "CI_MERGE_REQUEST_LABELS": "not-perf-accepted"}
    assert shell(folder, "\n".join(job["script"]), **env).returncode == status
    junit = (folder / job["artifacts"]["reports"]["junit"]).read_text()
    assert ("latency_p50_ms regressed" in junit) == bool(status)


def test_recording_on_request_and_then_the_gate_on_stored_baselines(origin, tmp_path):
    recorder, pusher = (clone(origin, tmp_path / name, "main") for name in ("record", "push"))
    assert run_job("github-record.yml", "record", recorder, DEVICE="cpu")
    shutil.copytree(recorder / "perf", pusher / "perf")
    assert run_job("github-record.yml", "push", pusher, GITHUB_RUN_ID="7")
    folder = clone(origin, tmp_path / "gate", "baselines-7")
    assert run_job("github-gpu.yml", "gate", folder, DEVICE="cpu")
    git(folder, "merge", "origin/slow")
    assert not run_job("github-gpu.yml", "gate", folder, DEVICE="cpu")
    assert "latency_p50_ms regressed (+200%)" in (folder / "summary.md").read_text()


@pytest.mark.parametrize(
    ("sha", "author", "posted"),
    [
        ("new", "User", "issues/5/comments"),
        ("new", "Bot", "issues/comments/9"),
        ("old", "Bot", None),
    ],
)
def test_the_comment_goes_to_the_runs_pull_request_and_replaces_our_last(
    project, sha, author, posted
):
    tool("jq")
    project.write("bin/gh", GH).chmod(0o755)
    project.write("perf/report.md", "$(touch injected) the report")
    project.write("pulls.json", json.dumps([{"number": 5, "head": {"sha": "new"}}]))
    project.write(
        "comments.json", json.dumps([{"id": 9, "user": {"type": author}, "body": "<m> a"}])
    )
    env = {"HEAD_SHA": sha, "MARK": "<m>", "GITHUB_REPOSITORY": "a/b"}
    assert run_job("github-comment.yml", "comment", project.path, **env)
    log = project.path / "posted"
    assert log.exists() == bool(posted)
    if posted:
        assert f"repos/a/b/{posted} " in log.read_text()
        assert "<m>\n$(touch injected) the report" in log.read_text()
