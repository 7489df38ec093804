"""A pytest that repeats the user's command only to collect a few files."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from pytest_recbench.hooks.options import SECOND_PYTEST

# Options that would start workers, narrow the selection, or overwrite the real run's files.
_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    "pyargs": False,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "maxfail": 0,
    "cacheclear": False,
    "debug": None,
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "benchmark_json": None,
    "log_file_mode": "a",
    "cov_append": True,
    "basetemp": None,
}


class SecondPytest:
    __name__ = SECOND_PYTEST

    def __init__(self, files: list[str], random_seed: object) -> None:
        self._files = files
        self._random_seed = random_seed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, Any, Any]:
        # pytest-cov starts this early, and would erase the data of the real run.
        early_config.known_args_namespace.cov_append = True
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        for name, value in {**_OVERRIDES, "randomly_seed": self._random_seed}.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if not hasattr(config.option, "log_file_mode"):  # pytest 8.0 cannot append
            config.option.log_file = os.devnull
        config.args = self._files
        return (yield)
