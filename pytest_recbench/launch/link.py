"""Plain-data messages between processes: one JSON object a line, over a socket."""

from __future__ import annotations

import os
import select
import socket
from collections import deque
from collections.abc import Iterable
from typing import Any

from pytest_recbench.clock import Clock
from pytest_recbench.system import System

Message = dict[str, Any]

CLOSED = "closed"  # the kind of the last message on every link


class Link:
    """One end of a connection. Sending never blocks, so a stuck peer cannot stall a watcher."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.inbox: deque[Message] = deque()
        self.is_open = True
        self._unsent = bytearray()
        self._unread = bytearray()
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)

    @classmethod
    def pair(cls) -> tuple[Link, Link]:
        one, other = socket.socketpair()
        return cls(one.detach()), cls(other.detach())

    def send(self, kind: str, **fields: Any) -> None:
        self.forward({"kind": kind, **fields})

    def forward(self, message: Message) -> None:
        if self.is_open:
            self._unsent += System.encode(message).encode() + b"\n"
            self._write()

    def flush(self) -> None:
        while self._unsent and self.is_open:
            _exchange([self], None)

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None after `timeout` seconds. A closed link always says so."""
        if not (self.inbox or self.is_open):
            return {"kind": CLOSED}
        wait([self], timeout)
        return self.inbox.popleft() if self.inbox else None

    def drain(self) -> Iterable[Message]:
        while self.inbox:
            yield self.inbox.popleft()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(self.descriptor)

    def _write(self) -> None:
        try:
            del self._unsent[: System.write(self.descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading finds the end, after the peer's last words

    def _read(self) -> None:
        while True:
            try:
                data = System.read(self.descriptor, 1 << 18)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self.close()
                self.inbox.append({"kind": CLOSED})
                return
            self._unread += data
            if b"\n" in data:
                *lines, self._unread = self._unread.split(b"\n")
                self.inbox.extend(System.decode(line.decode()) for line in lines)


def wait(links: list[Link], timeout: float | None) -> None:
    """Return when any link has a message in its inbox, or after `timeout` seconds."""
    deadline = None if timeout is None else Clock.monotonic() + timeout
    while not any(link.inbox for link in links):
        left = None if deadline is None else max(0.0, deadline - Clock.monotonic())
        _exchange(links, left)
        if left == 0:
            return


def _exchange(links: list[Link], timeout: float | None) -> None:
    open_links = {link.descriptor: link for link in links if link.is_open}
    poller = System.poll()
    for descriptor, link in open_links.items():
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if link._unsent else 0))
    for descriptor, events in poller.poll(None if timeout is None else min(timeout, 3600) * 1000):
        if events & select.POLLOUT:
            open_links[descriptor]._write()
        if events & ~select.POLLOUT:
            open_links[descriptor]._read()
