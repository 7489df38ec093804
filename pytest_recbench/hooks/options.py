"""Command-line options and their ini twins, read once into `Settings`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_recbench import values
from pytest_recbench.errors import RecbenchError

DEVICES = ("auto", "cpu", "cuda")
VERDICTS = ("regressed", "changed", "inconclusive", "new", "improved", "pass")  # worst first

_Reader = Callable[[str, str], Any]


class Settings(NamedTuple):
    update: bool
    skip: bool
    only: bool
    smoke: bool
    share_gpus: bool
    baselines: Path
    json: Path | None
    device: str
    profile: str | None
    start: str
    timeout: float
    gate: str
    fail_on: tuple[str, ...]
    require: tuple[str, ...]
    max_launches: int
    record_launches: int
    # Kept apart, because the baseline file and the marker rank between the two.
    command_line_tolerance: dict[str, float]
    ini_tolerance: dict[str, float]


SETTINGS = pytest.StashKey[Settings]()


def _choice(*known: str) -> _Reader:
    return lambda what, text: values.one_of(f"value for {what}:", text, known)


def _list_of(known: Collection[str]) -> _Reader:
    def read(what: str, text: str) -> tuple[str, ...]:
        names = text.replace(",", " ").split()
        if names == ["none"]:
            return ()
        return tuple(values.one_of(f"value for {what}:", name, known) for name in names)

    return read


def _count(what: str, text: str) -> int:
    return values.whole_number(what, values.from_text(text))


def _seconds(what: str, text: str) -> float:
    return values.positive_number(what, values.from_text(text))


def _profile(what: str, text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", text):
        raise RecbenchError(
            f"{what} names a folder: use up to 100 letters, digits, '.', '_' and '-', not {text!r}"
        )
    return text


def _tolerance(what: str, text: str) -> dict[str, float]:
    if "=" not in text:
        return values.tolerances(what, text) if text else {}
    found: dict[str, float] = {}
    for part in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        metric, named, share = part.rpartition("=")
        found |= values.tolerances(what, {metric.strip(): share} if named else share)
    return found


class _Option(NamedTuple):
    name: str
    metavar: str
    default: str
    read: _Reader | None  # None: a path
    help: str

    @property
    def flag(self) -> str:
        return f"--recbench-{self.name.replace('_', '-')}"

    @property
    def key(self) -> str:
        return f"recbench_{self.name}"


_OPTIONS = (
    _Option("baselines", "DIR", "baselines", None, "folder of the baseline files"),
    _Option("json", "PATH", "", None, "write all results to this JSON file"),
    _Option(
        "device",
        "auto|cpu|cuda",
        "auto",
        _choice(*DEVICES),
        "device for tests that name none; cuda fails where GPUs are missing",
    ),
    _Option("profile", "NAME", "", _profile, "name this machine's hardware profile yourself"),
    _Option(
        "start", "auto|fork|spawn", "auto", _choice("auto", "fork", "spawn"), "how ranks start"
    ),
    _Option("timeout", "SECONDS", "300", _seconds, "time for a launch, unless its marker says"),
    _Option(
        "tolerance",
        "SHARE",
        "",
        _tolerance,
        "allowed change from the baseline: 0.1 for the timings, or qps=0.1,memory_peak_mb=0.05",
    ),
    _Option("gate", "all|exact", "all", _choice("all", "exact"), "exact leaves timings ungated"),
    _Option(
        "fail_on",
        "VERDICTS",
        "regressed,changed",
        _list_of(VERDICTS[:-1]),
        "verdicts that fail a test, or none",
    ),
    _Option(
        "require",
        "timing,exact",
        "none",
        _list_of(("timing", "exact")),
        "fail the run unless every selected benchmark had a comparison of these kinds",
    ),
    _Option("max_launches", "N", "8", _count, "most launches spent on confirming a suspicion"),
    _Option("record_launches", "N", "5", _count, "launches behind each recorded baseline"),
)

_SWITCHES = {
    "skip": "skip all benchmarks",
    "only": "run benchmarks and nothing else",
    "smoke": "run one step of each benchmark, with no verdict",
    "share_gpus": "let ranks share GPUs, over Gloo, where there are too few",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("recbench", "performance assertions on distributed ranks")
    group.addoption(
        "--benchmark-update-baselines",
        action="store_true",
        dest="recbench_update",
        help="record what the selected benchmarks measure as their baselines",
    )
    for name, text in _SWITCHES.items():
        group.addoption(f"--recbench-{name.replace('_', '-')}", action="store_true", help=text)
    parser.addini("recbench_share_gpus", _SWITCHES["share_gpus"], type="bool", default=False)
    for option in _OPTIONS:
        text = option.help + (f" (default: {option.default})" if option.default else "")
        group.addoption(option.flag, metavar=option.metavar, help=text)
        parser.addini(option.key, text, default="")


def read_settings(config: pytest.Config) -> Settings:
    try:
        found = {option.name: _read(config, option) for option in _OPTIONS}
        del found["tolerance"]
        found["command_line_tolerance"] = _tolerance(
            "--recbench-tolerance", config.getoption("recbench_tolerance") or ""
        )
        found["ini_tolerance"] = _tolerance(
            "recbench_tolerance", _ini(config, "recbench_tolerance")
        )
        found |= {name: config.getoption(f"recbench_{name}") for name in (*_SWITCHES, "update")}
        found["share_gpus"] |= _ini(config, "recbench_share_gpus") == "True"
    except RecbenchError as error:
        raise pytest.UsageError(f"recbench: {error}") from None
    settings = Settings(**found)
    if settings.update and settings.smoke:
        raise pytest.UsageError(
            "recbench: --recbench-smoke runs one step, which is too few for "
            "--benchmark-update-baselines to record"
        )
    if settings.skip and settings.only:
        raise pytest.UsageError("recbench: --recbench-skip with --recbench-only leaves no test")
    return settings


def _ini(config: pytest.Config, key: str) -> str:
    try:
        value = config.getini(key)
    except (ValueError, TypeError, pytest.UsageError) as error:
        raise RecbenchError(f"{key}: {error}") from None
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    # pytest leaves quotes and trailing comments in an ini file's values.
    return re.sub(r"\s+[#;].*", "", text).strip().strip("\"'")


def _read(config: pytest.Config, option: _Option) -> Any:
    given = config.getoption(option.key)
    text = given or _ini(config, option.key) or option.default
    if not text:
        return None
    if option.read is None:
        base = config.invocation_params.dir if given else config.rootpath
        return base / Path(text).expanduser()
    return option.read(option.flag if given else option.key, text)
