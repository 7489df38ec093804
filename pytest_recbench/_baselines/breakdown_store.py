"""Recorded breakdowns: a file beside the timings, with one line for each benchmark.

They only explain a verdict, and never decide one. So they stay out of the files that people review.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from pytest_recbench._baselines.store import BaselineStore
from pytest_recbench._core.files import write_atomically, write_lock
from pytest_recbench._core.hardware_profile import HardwareProfile
from pytest_recbench._core.serialize import from_plain, stored_keys, to_plain
from pytest_recbench.errors import BaselineError, RecbenchError
from pytest_recbench.results import Breakdown, Part

SUFFIX = ".breakdown.jsonl"

_HEADER = '{"format":1}'
# Format 1. A part is stored as a list, in this order.
LAYOUT = {
    Breakdown: stored_keys("work_ms wait_ms held_mb parts least_ms step_ms"),
    Part: stored_keys("kind name ms worst_ms worst_rank calls mb site"),
}
# GitHub and GitLab fold such files in a review. A merge keeps both sides' lines.
_ATTRIBUTES = f"*{SUFFIX} linguist-generated gitlab-generated merge=union\n"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_decode_start = json.JSONDecoder().raw_decode


def breakdown_path(baseline_file: Path) -> Path:
    return baseline_file.with_suffix(SUFFIX)


def load(
    store: BaselineStore, profile: HardwareProfile, file: Path, key: str
) -> tuple[Breakdown, bool] | None:
    """The breakdown, and whether it is from this hardware. Another's counts still hold here."""
    folders = [path.name for path in sorted(store.folder.glob(f"{profile.family}-*"))]
    for folder in dict.fromkeys([profile.name, *folders]):
        path = breakdown_path(store.path(folder, file))
        if line := _lines(path).get(key):
            try:
                data = json.loads(line)[1]
                parts = [dict(zip(LAYOUT[Part], row, strict=True)) for row in data["parts"]]
                breakdown = from_plain(Breakdown, {**data, "parts": parts}, layout=LAYOUT)
                return breakdown, folder == profile.name
            except (RecbenchError, ValueError, LookupError, TypeError) as error:
                raise _unreadable(path, f"the line of {key!r} is damaged ({error})") from None
    return None


def update(folder: Path, baseline_file: Path, changes: Mapping[str, Breakdown | None]) -> None:
    """None removes a benchmark's line."""
    path = breakdown_path(baseline_file)
    try:
        with write_lock(path):
            lines = {key: line for key, line in _lines(path).items() if key not in changes}
            for key, breakdown in changes.items():
                if breakdown:
                    data = to_plain(breakdown, LAYOUT)
                    data["parts"] = [list(part.values()) for part in data["parts"]]
                    lines[key] = _encode([key, data])
            if not lines:
                path.unlink(missing_ok=True)
                return
            write_atomically(path, "\n".join([_HEADER, *map(lines.__getitem__, sorted(lines)), ""]))
        with contextlib.suppress(FileExistsError), (folder / ".gitattributes").open("x") as file:
            file.write(_ATTRIBUTES)
    except OSError as error:
        raise BaselineError(f"cannot write {path}: {error}") from None


def keys(baseline_file: Path) -> list[str]:
    return list(_lines(breakdown_path(baseline_file)))


def _lines(path: Path) -> dict[str, str]:
    try:
        header, *lines = path.read_text("utf-8-sig").splitlines() or [""]
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise _unreadable(path, str(error)) from None
    if header != _HEADER:
        raise _unreadable(
            path, f"its first line is not {_HEADER}, so a newer version may have made it"
        )
    found = {}
    for number, line in enumerate(lines, 2):
        if line.strip() not in ("", _HEADER):
            try:
                # The key alone: an update of 500 benchmarks must not parse them all 500 times.
                found[str(_decode_start(line, 1)[0])] = line
            except (ValueError, RecursionError):
                raise _unreadable(path, f"line {number} is damaged") from None
    return found


def _unreadable(path: Path, cause: str) -> BaselineError:
    return BaselineError(
        f"cannot read {path}: {cause}. It is left as it was. Delete it, and record again."
    )
