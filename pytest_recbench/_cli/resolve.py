"""`recbench resolve`: merges the baseline files that git could not."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from pathlib import Path

from pytest_recbench._against import git
from pytest_recbench._baselines import breakdown_store
from pytest_recbench._baselines.baseline_format import BaselineFile, parse, render
from pytest_recbench._baselines.merging import Merge
from pytest_recbench._baselines.store import is_profile_name
from pytest_recbench._core.files import write_atomically, write_lock
from pytest_recbench._core.text import count, printable
from pytest_recbench.errors import RecbenchError

_HUNK = re.compile(
    rb"^<{7}[^\n]*\n(?P<ours>.*?)(?:^\|{7}[^\n]*\n.*?)?^={7}\r?\n(?P<theirs>.*?)^>{7}[^\n]*\n?",
    re.DOTALL | re.MULTILINE,
)


def run(options: argparse.Namespace) -> int:
    top = git.work_tree(Path.cwd())
    unmerged = git.unmerged(top)
    paths = sorted(
        path
        for path in {*unmerged, *git.with_conflict_markers(top, "*.json")}
        if path.name.endswith((".json", breakdown_store.SUFFIX))
        and any(map(is_profile_name, path.relative_to(top).parent.parts))
    )
    left = 0
    for path in paths:
        try:
            with write_lock(path):
                versions = git.versions(top, unmerged[path]) if path in unmerged else _sides(path)
                notes = []
                if path.suffix == ".json":
                    notes = _resolve_entries(path, versions, options.side)
                else:
                    _write(path, breakdown_store.merged(path, *versions))
            git.mark_resolved(top, path)
        except (RecbenchError, OSError) as error:
            left += 1
            print(printable(f"left      {os.path.relpath(path)}: {error}"))
            continue
        for line in (f"resolved  {os.path.relpath(path)}", *(f"  {note}" for note in notes)):
            print(printable(line))
    if paths:
        print(f"Resolved and staged {count(len(paths) - left, 'file')} of {len(paths)}.")
    else:
        print("No baseline file has a conflict.")
    return int(bool(left))


def _sides(path: Path) -> git.Versions:
    """From the markers, for a conflict that was staged or committed, and that git has forgotten."""
    content = path.read_bytes()
    return git.Versions(None, _HUNK.sub(rb"\g<ours>", content), _HUNK.sub(rb"\g<theirs>", content))


def _resolve_entries(path: Path, versions: git.Versions, side: str | None) -> list[str]:
    base, ours, theirs = (_parsed(*each) for each in zip(versions._fields, versions, strict=True))
    merge = Merge(base, theirs, ours) if side == "theirs" else Merge(base, ours, theirs)
    result = merge.result()
    on_disk = None
    with contextlib.suppress(RecbenchError, FileNotFoundError):
        on_disk = parse(path.read_bytes())
    if on_disk not in (None, ours, theirs, result):
        raise RecbenchError("it was merged by hand. If it is right, `git add` it.")
    if merge.typed_twice and side is None:
        raise RecbenchError(
            f"both sides typed another value for {', '.join(merge.typed_twice)}. "
            "Choose with --ours or --theirs."
        )
    _write(path, render(result) if result.benchmarks else None)
    whose = "theirs" if side == "theirs" else "ours"
    return [
        *(
            f"{key}: both sides recorded it, and {whose} is kept. Record it again after the merge."
            for key in merge.recorded_twice
        ),
        *(f"{place}: both sides typed it, and {whose} is kept." for place in merge.typed_twice),
        *(f"{key}: one side removed it and one changed it, so it is kept." for key in merge.kept),
    ]


def _parsed(name: str, content: bytes | None) -> BaselineFile:
    try:
        return BaselineFile() if content is None else parse(content)
    except RecbenchError as error:
        raise RecbenchError(f"git's version {name!r} cannot be read: {error}") from None


def _write(path: Path, text: str | None) -> None:
    if text is None:
        path.unlink(missing_ok=True)
    else:
        write_atomically(path, text)
