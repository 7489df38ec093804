"""The two ways in which a child of the keeper becomes a rank."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import NoReturn

import pytest

from pytest_recbench.hooks.marker import name_in_file, uses_fixture
from pytest_recbench.launch import linux
from pytest_recbench.launch.forking import SharedState
from pytest_recbench.launch.keeper import RankFiles
from pytest_recbench.launch.link import Link
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.rank.process import global_captures
from pytest_recbench.rank.protocol import run_rank
from pytest_recbench.torchrec.install import import_problem

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from pytest_recbench.rank.spawned import main; main(int(sys.argv[1]))"
)


def preload(tests: Iterable[pytest.Item]) -> None:
    """Import once what every forked rank would otherwise import for itself."""
    functions = [item for item in tests if isinstance(item, pytest.Function)]
    for fixture, module in (("sharded_module", "sharding"), ("vbkjt_batch", "batches")):
        if any(uses_fixture(item, fixture) for item in functions) and not import_problem():
            importlib.import_module(f"pytest_recbench.torchrec.{module}")


class RankEntry:
    """Made before the first test, it keeps how the session looked then."""

    def __init__(
        self, config: pytest.Config, tests: Sequence[pytest.Item], environment: Mapping[str, str]
    ) -> None:
        self._config = config
        self._tests = tests
        self._environment = environment
        self._path = list(map(str, sys.path))
        self._shared_state = SharedState()

    def __call__(self, order: RankOrder, link: Link, files: RankFiles) -> NoReturn:
        if order.start == "spawn":
            self._spawn(order, link, files)
        self._shared_state.restore()
        run_rank(self._tests[order.test], order, link, files)

    def _spawn(self, order: RankOrder, link: Link, files: RankFiles) -> NoReturn:
        config, item = self._config, self._tests[order.test]
        # Until the test starts, the new pytest writes to the rank's files, not to the terminal.
        terminal = [
            os.dup(getattr(capture, "targetfd_save", descriptor))
            for descriptor, capture in enumerate(global_captures(config))
        ]
        for source, target in ((terminal[0], 0), (files.stdout, 1), (files.stderr, 2)):
            os.dup2(source, target)
        worker = getattr(config, "workerinput", None)
        handover = {
            "order": asdict(order),
            "link": link.descriptor,
            "files": files,
            "terminal": terminal,
            "argv": sys.argv,
            "args": list(map(str, config.invocation_params.args)),
            "plugins": [p for p in config.invocation_params.plugins or () if isinstance(p, str)],
            "file": os.path.relpath(item.path, config.invocation_params.dir),
            "test": name_in_file(item),
            "random_seed": config.getoption("randomly_seed", None),
            "worker": worker and {key: worker[key] for key in ("workerid", "testrunuid")},
        }
        with tempfile.TemporaryFile("w+") as file:
            json.dump(handover, file)
            file.seek(0)
            for descriptor in (file.fileno(), link.descriptor, *files, *terminal):
                os.set_inheritable(descriptor, True)
            linux.pin(0, order.cpus)  # its imports must not run on cores that others have leased
            os.chdir(config.invocation_params.dir)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            os.execve(
                sys.executable,
                [sys.executable, *flags, "-c", _BOOTSTRAP, str(file.fileno()), *self._path],
                {
                    **self._environment,
                    **order.device_environment,
                    "PYTHONHASHSEED": order.hash_seed,
                },
            )
