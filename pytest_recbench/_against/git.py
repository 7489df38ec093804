"""Reading a commit out of the user's repository, without writing anything into it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_recbench.errors import RecbenchError

# A git hook that runs pytest hands these down, and they would point every call at the real index.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
_SETTINGS = ("core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false")
_SUBMODULE_MODE = "160000 "
_DEEPEN = (
    "This clone is shallow. Run `git fetch --unshallow`, or clone with all history "
    "(fetch-depth: 0 for actions/checkout, GIT_DEPTH: 0 on GitLab)."
)


class GitFailed(RecbenchError):
    pass


class Base(NamedTuple):
    work_tree: Path
    ref: str
    commit: str
    note: str | None

    @property
    def label(self) -> str:
        short = self.commit[:7]
        return short if self.commit.startswith(self.ref) else f"{self.ref} ({short})"


BASE_COMMIT = pytest.StashKey[Base]()


def resolve(ref: str, folder: Path) -> Base:
    """`REF...` stands for the commit at which HEAD left REF."""
    option = f"--recbench-against={ref}"
    try:
        top = Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitFailed as error:
        raise RecbenchError(f"{option} needs a git work tree at {folder}: {error}") from None
    name = ref.removesuffix("...")
    commit = _ask(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    is_shallow = _ask(top, "rev-parse", "--is-shallow-repository") == "true"
    deepen = _DEEPEN if is_shallow else ""
    if commit is None:
        advice = f"{_how_to_fetch(top, name)} {deepen}".strip()
        raise RecbenchError(f"{option}: this repository has no such commit. {advice}")
    fork_point = _ask(top, "merge-base", commit, "HEAD")
    if name != ref:
        if fork_point is None:
            raise RecbenchError(f"{option}: {name} and HEAD have no commit in common. {deepen}")
        return Base(top, ref, fork_point, None)
    note = None
    if fork_point not in (None, commit):
        note = (
            f"{ref} has commits that HEAD lacks, and their effects count as differences too. "
            f"--recbench-against={ref}... starts from where the two parted."
        )
    return Base(top, ref, commit, note)


def _how_to_fetch(top: Path, name: str) -> str:
    remotes = (_ask(top, "remote") or "").split()
    remote, _, branch = name.partition("/")
    if remote in remotes and branch:
        return f"To fetch it: git fetch {remote} {branch}:refs/remotes/{name}"
    for remote in remotes:
        if _ask(top, "rev-parse", "--verify", "--quiet", f"{remote}/{name}"):
            return f"Did you mean {remote}/{name}?"
    if remotes and not set(name) & set("~^"):
        return f"Check its spelling, or run `git fetch {remotes[0]} {name}` and give FETCH_HEAD."
    return "Check its spelling."


def check_out(repository: Path, commit: str, target: Path) -> list[str]:
    """Write the commit's files into `target`. Returns those that differ in the work tree."""
    target.mkdir(parents=True, exist_ok=True)
    index = target.with_name(f".{target.name}.index")
    try:
        _git(repository, "read-tree", commit, index=index)
        _git(repository, f"--work-tree={target}", "checkout-index", "--all", index=index)
        listed = _git(repository, "diff", "--name-only", "--no-ext-diff", "-z", index=index)
        added = _git(repository, "ls-files", "--others", "--exclude-standard", "-z", index=index)
        entries = _git(repository, "ls-files", "--stage", "-z", index=index).split("\0")
    finally:
        index.unlink(missing_ok=True)
    changed = [path for path in f"{listed}\0{added}".split("\0") if path]
    for entry in entries:
        details, _, path = entry.partition("\t")
        if details.startswith(_SUBMODULE_MODE) and (repository / path / ".git").exists():
            changed += _check_out_submodule(repository, path, details.split()[1], target)
    return changed


def _check_out_submodule(repository: Path, path: str, commit: str, target: Path) -> list[str]:
    if _ask(repository / path, "cat-file", "-t", commit) is None:
        raise RecbenchError(
            f"the base needs commit {commit[:7]} of the submodule {path}. "
            f"To fetch it: git -C {path} fetch origin {commit}"
        )
    return [f"{path}/{file}" for file in check_out(repository / path, commit, target / path)]


def tracked(repository: Path, files: Collection[str]) -> set[str]:
    """Those of these files that are in the index, even if a pattern ignores them."""
    if not files:
        return set()
    listed = _git(repository, "ls-files", "--recurse-submodules", "-z")
    return set(listed.split("\0")).intersection(files)


def _ask(folder: Path, *arguments: str) -> str | None:
    try:
        return _git(folder, *arguments)
    except GitFailed:
        return None


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    settings = [
        word for each in (*_SETTINGS, f"core.hooksPath={os.devnull}") for word in ("-c", each)
    ]
    try:
        done = subprocess.run(
            ["git", *settings, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
    except OSError as error:
        raise GitFailed(f"git does not run ({error})") from None
    if done.returncode:
        raise GitFailed(f"git says: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")
