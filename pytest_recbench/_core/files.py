"""Locks that all runs on a machine share, and writes that are never half done."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

from pytest_recbench._core.metrics import MB
from pytest_recbench.errors import RecbenchError

_WRITE_LOCK_SECONDS = 120


def machine_lock(name: str) -> BaseFileLock:
    """A lock that the kernel frees when its holder dies."""
    # Not TMPDIR: CI runners give each job its own, and jobs must see each other's locks.
    common = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("RECBENCH_LOCK_DIR") or Path(common, "pytest-recbench-locks"))
    try:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            # No sticky bit: with it, Linux refuses to open another user's lock file.
            with contextlib.suppress(PermissionError):  # another user has just made it
                folder.chmod(0o777)
    except OSError as error:
        raise RecbenchError(
            f"cannot make the folder for locks: {error}. Set RECBENCH_LOCK_DIR to a writable one."
        ) from None
    return FileLock(folder / f"{name}.lock", mode=0o666, timeout=_WRITE_LOCK_SECONDS)


def write_lock(path: Path) -> BaseFileLock:
    """The lock for one file. It lives elsewhere, so that it never shows in `git status`."""
    # Few buckets, so that lock files do not pile up.
    bucket = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:2]
    return machine_lock(f"write-{bucket}")


def read_limited(path: Path, most_mb: int) -> bytes:
    """Refuses a larger file before it fills the memory."""
    if (size := path.stat().st_size) > most_mb * MB:
        raise RecbenchError(f"it has {size / MB:,.0f} MB, and the limit is {most_mb} MB")
    if path.is_file():
        return path.read_bytes()
    with path.open("rb") as stream:  # a pipe has no size
        content = stream.read(most_mb * MB + 1)
    if len(content) > most_mb * MB:
        raise RecbenchError(f"it is longer than the limit of {most_mb} MB")
    return content


def write_report(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():
        with contextlib.suppress(BrokenPipeError):  # its reader has seen enough
            path.write_text(text, "utf-8", "backslashreplace")  # a pipe or a device is not replaced
        return
    # With a draft of its own it needs no lock, and can report that locks do not work.
    write_atomically(path, text, f".{os.getpid()}.tmp")


def write_atomically(path: Path, text: str, draft_suffix: str = ".tmp") -> bytes:
    """Replace the file whole or not at all, and return its bytes. Hold its `write_lock`."""
    content = text.encode("utf-8", "backslashreplace")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # One fixed name: the next write takes over whatever a killed one left.
    draft = path.with_name(f".{path.name}{draft_suffix}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return content
