"""Whether a fork of this process is a faithful copy of it, and how to make it more so."""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import stat
import sys
import threading
import warnings
from pathlib import Path

from pytest_recbench._core import linux
from pytest_recbench._core.clock import Clock

# These run threads that no test depends on.
_HARMLESS_THREAD_OWNERS = {"execnet", "pytest_rerunfailures", "pytest_timeout", "tqdm"}
_HARMLESS_NATIVE_THREADS = ("jemalloc_bg_thd",)


def fork() -> int:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError):
            if stream:
                stream.flush()
    with warnings.catch_warnings():
        # Python 3.12 warns of any thread. `obstacle` tells the harmful ones from the rest.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def obstacle() -> str | None:
    """Why a fork is unsafe. Call it just after one, when OpenBLAS has stopped its threads."""
    import torch

    if torch.cuda.is_initialized():
        return "CUDA was started during collection"
    if torch.distributed.is_initialized():
        return "a process group was made during collection"
    frames = sys._current_frames()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in frames.items():
        owners = {str(frame.f_globals.get("__name__")).partition(".")[0]}
        while frame.f_back:
            frame = frame.f_back
            owners.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        if ident != threading.get_ident() and not owners & _HARMLESS_THREAD_OWNERS:
            return f"the thread {names.get(ident, ident)!r} was started before the tests"
    for _ in range(10):  # a thread that was just joined stays listed for a moment
        running = [
            name for name in linux.threads().values() if name not in _HARMLESS_NATIVE_THREADS
        ]
        if len(running) <= len(frames):
            return None
        Clock.sleep(0.005)
    return "native threads, such as OpenMP's or CUDA's, were started during collection"


class SharedState:
    """What a fork resets or shares, where a fresh process would have a copy of its own."""

    def __init__(self) -> None:
        self._random = random.getstate()
        self._offsets = {}
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            with contextlib.suppress(OSError):
                is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)

    def restore(self) -> None:
        random.setstate(self._random)
        for descriptor, offset in self._offsets.items():
            with (
                contextlib.suppress(OSError),
                Path(f"/proc/self/fd/{descriptor}").open("rb") as own,
            ):
                os.lseek(own.fileno(), offset, os.SEEK_SET)
                os.dup2(own.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
