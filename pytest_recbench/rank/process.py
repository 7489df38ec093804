"""Turns a copy of pytest into a rank: its own cores, streams, folders and seeds."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import os
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

from pytest_recbench.launch import linux
from pytest_recbench.launch.keeper import RankFiles
from pytest_recbench.launch.order import RankOrder

# Their listeners write to terminals, files and sockets that belong to the pytest process.
_REPORTING_HOOKS = (
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
)


def prepare(config: pytest.Config, order: RankOrder, files: RankFiles) -> None:
    faulthandler.enable(files.stack)
    faulthandler.register(linux.STACK_SIGNAL, files.stack)
    os.environ.update(
        order.device_environment,
        RANK=str(order.rank),
        WORLD_SIZE=str(order.world_size),
        LOCAL_RANK=str(order.local_rank),
        LOCAL_WORLD_SIZE=str(order.local_world_size),
        GROUP_RANK=str(order.node),
    )
    for thread in linux.threads():
        linux.pin(thread, order.cpus)
    if order.backend == "gloo":
        _stop_preempting_on_wake_up()
    if order.errand.is_paired:
        # Otherwise each step faults its temporaries in again, at a cost that varies by launch.
        linux.keep_freed_memory()
    torch.set_num_threads(order.threads)
    # Unseeded data would make exact metrics vary. A seed that a person chose is small.
    if torch.initial_seed() >= 2**32:
        torch.manual_seed(0)
    for name, capture in zip(("stdout", "stderr"), global_captures(config)[1:], strict=True):
        if hasattr(capture, "targetfd"):
            # Keep pytest's objects, since logging handlers hold them, but swap the file beneath.
            os.dup2(getattr(files, name), capture.tmpfile.fileno(), inheritable=False)
    for name in _REPORTING_HOOKS:
        hook = getattr(config.hook, name)
        for plugin in {id(impl.plugin): impl.plugin for impl in hook.get_hookimpls()}.values():
            hook._remove_plugin(plugin)
    use_temp_folder(config, order)
    atexit._clear()
    gc.freeze()


def _stop_preempting_on_wake_up() -> None:
    """Gloo's socket thread spins on a lock. If it preempts the holder, a whole time slice is lost.

    That adds milliseconds to collectives at random. Threads that start later inherit the class.
    """
    with contextlib.suppress(OSError):  # some sandboxes forbid it, and then all launches pay alike
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def global_captures(config: pytest.Config) -> list[Any]:
    """pytest's capture of stdin, stdout and stderr; None for each that it does not capture."""
    manager = config.pluginmanager.getplugin("capturemanager")
    capturing = getattr(manager, "_global_capturing", None)
    return [getattr(capturing, name, None) for name in ("in_", "out", "err")]


def use_temp_folder(config: pytest.Config, order: RankOrder) -> None:
    for path in (order.temp_path, order.shared_path):
        Path(path).mkdir(parents=True, exist_ok=True)
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = Path(order.temp_path)


def finish() -> None:
    """Do what a Python process does at its end, since a rank never gets there."""
    atexit._run_exitfuncs()
    coverage = sys.modules.get("coverage")
    measuring = coverage.Coverage.current() if coverage else None
    # Only a run that gives each process a data file of its own will merge ours.
    if measuring and (measuring._data_suffix or measuring.get_option("run:parallel")):
        measuring.stop()
        measuring.save()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
