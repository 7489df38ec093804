"""The two ways in which a child of the fork server becomes a rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import pytest

from pytest_recbench._core import linux
from pytest_recbench._core.markers import name_in_file
from pytest_recbench._core.pytest_internals import uncaptured_descriptors
from pytest_recbench._ipc.connection import Connection
from pytest_recbench._ipc.rank_config import RankConfig
from pytest_recbench._launch.fork_safety import SharedState
from pytest_recbench._launch.fork_server import RankFiles
from pytest_recbench._rank import spawned
from pytest_recbench._rank.child_pytest import child_command, inherited
from pytest_recbench._rank.process import library_environment
from pytest_recbench._rank.protocol import run_rank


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

    def __call__(
        self, rank_config: RankConfig, connection: Connection, files: RankFiles
    ) -> NoReturn:
        if rank_config.start == "spawn":
            self._spawn(rank_config, connection, files)
        self._shared_state.restore()
        run_rank(self._tests[rank_config.test], rank_config, connection, files)

    def _spawn(self, rank_config: RankConfig, connection: Connection, files: RankFiles) -> NoReturn:
        config, item = self._config, self._tests[rank_config.test]
        # Until the test starts, the new pytest writes to the rank's files, not to the terminal.
        terminal = list(map(os.dup, uncaptured_descriptors(config)))
        for source, target in ((terminal[0], 0), (files.stdout, 1), (files.stderr, 2)):
            os.dup2(source, target)
        worker = getattr(config, "workerinput", None)
        handover = spawned.RankHandover(
            **inherited(config),
            argv=sys.argv,
            args=list(map(str, config.invocation_params.args)),
            files=[os.path.relpath(item.path, config.invocation_params.dir)],
            trees=rank_config.options.trees if rank_config.options.is_base else None,
            connection=connection.descriptor,
            rank_config=rank_config,
            test=name_in_file(item),
            rank_files=files,
            terminal=terminal,
            xdist_worker=worker and {key: worker[key] for key in ("workerid", "testrunuid")},
        )
        command, file = child_command(sys.executable, spawned.__name__, self._path, handover)
        for descriptor in (file.fileno(), connection.descriptor, *files, *terminal):
            os.set_inheritable(descriptor, True)
        linux.pin(0, rank_config.cpus)  # its imports must not run on cores that others have leased
        os.chdir(config.invocation_params.dir)
        own = {**library_environment(rank_config), "PYTHONHASHSEED": rank_config.hash_seed}
        os.execve(sys.executable, command, {**self._environment, **own})
