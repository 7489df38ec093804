"""Runs one test through pytest's own protocol, and sends back plain data."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Generator
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from pytest_recbench.against.isolation import Trees, leak
from pytest_recbench.clock import Clock
from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.fixtures import RANK_CONTEXT
from pytest_recbench.hooks.marker import spec_of
from pytest_recbench.hooks.options import SETTINGS
from pytest_recbench.launch.keeper import RankFiles
from pytest_recbench.launch.link import Link
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.launch.referee import is_consequence
from pytest_recbench.plain import to_plain
from pytest_recbench.rank import process
from pytest_recbench.rank.context import RankContext
from pytest_recbench.rank.peers import Peers

# Long enough for peers to read our last collective. Leaving then frees one that waits for more.
_LINGER_SECONDS = 1.0


def run_rank(item: pytest.Item, order: RankOrder, link: Link, files: RankFiles) -> NoReturn:
    assert isinstance(item, pytest.Function)
    config = item.config
    process.prepare(config, order, files)
    peers = Peers(link, order.rank, order.world_size)
    plugin = _RankPlugin(item, order, peers)
    config.pluginmanager.register(plugin, "recbench-rank")
    peers.send("phase", phase="setup")
    try:
        config.hook.pytest_runtest_protocol(item=item, nextitem=None)
    except pytest.exit.Exception as stop:
        plugin.send_trouble("exit", "call", stop.msg, {"returncode": stop.returncode})
    except KeyboardInterrupt:
        plugin.send_trouble("failed", "call", "KeyboardInterrupt", None)
    if order.rank == 0 and not plugin.had_trouble:
        measurements = config.stash[RANK_CONTEXT].recbench.finish()
        peers.send("measurements", measurements=to_plain(measurements))
    trees = order.errand.verifies and order.errand.trees
    if trees and (text := leak(Trees.load(trees))):
        peers.send("leak", text=text)
    process.finish()
    peers.send("phase", phase="done")
    if not plugin.had_trouble:
        Clock.sleep(_LINGER_SECONDS)
    os._exit(0)


class _RankPlugin:
    def __init__(self, item: pytest.Function, order: RankOrder, peers: Peers) -> None:
        spec = spec_of(item)
        assert spec is not None
        self.had_trouble = False
        self._item = item
        self._spec = spec
        self._order = order
        self._peers = peers
        # The pytest process sees this marker too, and applies it once it has the verdict.
        self._xfail_is_known = item.get_closest_marker("xfail") is not None
        self._known_properties = len(item.user_properties)

    def send_trouble(self, outcome: str, when: str, text: str, report: object) -> None:
        self.had_trouble = True
        self._peers.send("trouble", outcome=outcome, when=when, text=text, report=report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        # Ahead of plugins that rerun tests: a rerun needs fresh ranks, all of them.
        runtestprotocol(item, nextitem=None)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        smoke = item.config.stash[SETTINGS].smoke
        item.config.stash[RANK_CONTEXT] = RankContext(self._order, self._spec, self._peers, smoke)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._peers.send("phase", phase="call")
        if self._spec.whole_body:
            self._time_whole_body()
        yield
        self._finish_device_work()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        self._peers.send("phase", phase="teardown")
        yield
        self._finish_device_work()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        info = call.excinfo
        # Leave our frames out of the traceback, unless the fault looks like our own.
        if info and (info.errisinstance(RecbenchError) or not _is_ours(info.traceback[-1])):
            for entry in filter(_is_ours, info.traceback):
                entry.frame.f_globals["__tracebackhide__"] = True
        report = yield
        if info and is_consequence(cause_of(report)):
            call.excinfo = None  # --pdb is for the rank that caused it
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_subtest = hasattr(report, "context")
        text = cause_of(report)
        is_xpass = report.failed and text.startswith("[XPASS(strict)]")
        if report.failed and not (is_xpass and self._xfail_is_known):
            self.send_trouble("failed", report.when, text, _plain_report(report))
        elif report.skipped and not is_subtest:
            outcome = "xfailed" if hasattr(report, "wasxfail") else "skipped"
            text = getattr(report, "wasxfail", text)
            self.send_trouble(outcome, report.when, text, _plain_report(report))
        suffix = f" {report.when}"
        sections = [
            (report.when, title.removeprefix("Captured ").removesuffix(suffix), content)
            for title, content in report.sections
            if title.endswith(suffix)
        ]
        properties = [
            (str(name), value if isinstance(value, str | int | float | None) else str(value))
            for name, value in report.user_properties[self._known_properties :]
        ]
        if sections or properties:
            self._peers.send("output", sections=sections, properties=properties)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the hook replays those of collection, which pytest has shown
            category = warning_message.category
            warning = {
                "text": str(warning_message.message),
                "category": [category.__module__, category.__qualname__],
                "filename": warning_message.filename,
                "lineno": warning_message.lineno,
            }
            self._peers.send("warning", warning=warning)

    def pytest_enter_pdb(self) -> None:
        self._peers.ask("debugger")
        print(f"recbench: this is rank {self._order.rank} of {self._order.world_size}", flush=True)

    def pytest_leave_pdb(self) -> None:
        self._peers.send("debugged")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        """The launch's timeout stands in for pytest-timeout's, unless that times the body alone."""
        return None if settings.func_only else True

    def _finish_device_work(self) -> None:
        """A peer may still need our queued collectives, and a kernel's error is this test's."""
        if not self.had_trouble:
            self._item.config.stash[RANK_CONTEXT].device.synchronize()

    def _time_whole_body(self) -> None:
        body = self._item.obj
        if inspect.iscoroutinefunction(body):
            pytest.fail(
                "The body of an async test cannot be the timed step. "
                "Hand a plain function to the recbench fixture.",
                pytrace=False,
            )
        recbench = self._item.config.stash[RANK_CONTEXT].recbench

        @functools.wraps(body)
        def timed_body(**fixtures: object) -> None:
            recbench.measure_body(functools.partial(body, **fixtures), list(fixtures.values()))

        self._item.obj = timed_body


def _is_ours(entry: Any) -> bool:
    return str(entry.frame.f_globals.get("__name__")).startswith("pytest_recbench.")


def cause_of(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr or "")


def _plain_report(report: pytest.TestReport) -> dict[str, Any]:
    """Only pytest's own fields: what plugins hang on a report may not be plain data."""
    bare = pytest.TestReport(
        report.nodeid, report.location, {}, report.outcome, report.longrepr, report.when
    )
    return bare._to_json()
