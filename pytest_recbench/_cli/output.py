"""Standard output that outlives its reader."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Any


class _Pipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


@contextlib.contextmanager
def tolerating_a_closed_pipe() -> Iterator[None]:
    """Under `| head`, a command must still finish its writes, and exit with its own status."""
    stdout = sys.__stdout__
    if stdout is None or stdout is not sys.stdout:  # it is closed, or a caller captures it
        yield
        return
    pipe = io.BufferedWriter(_Pipe(stdout.fileno(), "w", closefd=False))
    stream = io.TextIOWrapper(pipe, stdout.encoding, "backslashreplace", line_buffering=True)
    with stream, contextlib.redirect_stdout(stream):
        yield
