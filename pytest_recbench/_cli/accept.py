"""`recbench accept`: baselines from a results file, for hardware that one does not own."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from pytest_recbench._baselines.baseline_format import BaselineFile, parse, render
from pytest_recbench._baselines.entries import updated_entry
from pytest_recbench._baselines.store import BaselineStore
from pytest_recbench._core.options import DEVICES
from pytest_recbench._core.text import count, printable
from pytest_recbench._judge import recording
from pytest_recbench._judge.outcome import BenchmarkOutcome, matches
from pytest_recbench._report.results_file import read_results
from pytest_recbench.errors import RecbenchError

_ENOUGH_LAUNCHES = 3


def run(options: argparse.Namespace) -> int:
    outcomes = read_results(options.results)[0]
    for glob in options.globs:
        if not any(matches(glob, outcome.id) for outcome in outcomes):
            raise RecbenchError(f"no test in {options.results} matches {glob!r}")
    chosen = [o for o in outcomes if any(matches(glob, o.id) for glob in options.globs or ["*"])]
    if not any(outcome.findings for outcome in chosen):
        raise RecbenchError(f"{options.results} has no figures to accept")
    # All that can be refused is refused before the first write.
    plans = [(outcome, *_plan(outcome, options)) for outcome in chosen]
    accepted = []
    for outcome, target, obstacle in plans:
        print(
            printable(
                f"left      {outcome.id}: {obstacle}" if obstacle else f"accepted  {outcome.id}"
            )
        )
        if target and outcome.profile and not obstacle:
            series = [finding.series for finding in outcome.findings]
            notes = recording.record(
                target[0], outcome.profile, target[1], {outcome.stored_as: series}
            )
            notes += [note for each in series for note in recording.advice(each.launches)]
            for note in dict.fromkeys(notes):
                print(printable(note))
            accepted.append((target[0].folder, len(series[0].by_launch)))
    folders = " and ".join(sorted({str(folder) for folder, _ in accepted}))
    print(f"{count(len(accepted), 'test')} accepted." + (f" Commit {folders}." if accepted else ""))
    if thin := sum(launches < _ENOUGH_LAUNCHES for _, launches in accepted):
        print(
            f"{thin} of them had under {_ENOUGH_LAUNCHES} launches, too few to know the noise of "
            "their timings. Let CI run with --recbench-min-launches=5."
        )
    return 0


def _plan(
    outcome: BenchmarkOutcome, options: argparse.Namespace
) -> tuple[tuple[BaselineStore, Path] | None, str | None]:
    """The store and the test's file, and any reason to leave its baseline alone."""
    if outcome.profile is None or outcome.is_smoke:
        return None, "it ran with --recbench-smoke" if outcome.is_smoke else f"it {outcome.status}"
    if obstacle := recording.obstacle(finding.judgement for finding in outcome.findings):
        return None, obstacle
    _check_storable(outcome)
    here = Path.cwd()
    root = next((f for f in (here, *here.parents) if (f / outcome.file).is_file()), None)
    if root is None and options.baselines is None:
        raise RecbenchError(
            f"{outcome.file} is not here. Run this in the project's rootdir, or give --baselines."
        )
    if options.baselines is None and _leaves(outcome.baselines):
        raise RecbenchError(f"that run kept baselines in {outcome.baselines}: give --baselines")
    root = root or here
    store = BaselineStore(options.baselines or root / outcome.baselines, root)
    file = root / outcome.file
    stored = store.load(outcome.profile, file).of_test(outcome.stored_as).values()
    recorded = [
        m.launches or 0 for b in stored if b.of_profile for m in b.of_profile.metrics.values()
    ]
    has_passed = all(f.status == "pass" for f in outcome.findings)
    launches = outcome.findings[0].judgement.launches
    if has_passed and not options.all and max(recorded, default=0) > launches:
        return None, "it passed, and its baseline rests on more launches (--all replaces it)"
    return (store, file), None


def _leaves(folder: str) -> bool:
    return Path(folder).is_absolute() or ".." in Path(folder).parts


def _check_storable(outcome: BenchmarkOutcome) -> None:
    """The file may come from a stranger's pull request."""
    assert outcome.profile
    try:
        if not re.fullmatch(rf"({'|'.join(DEVICES)})-\w[\w.-]*", outcome.profile.name):
            raise RecbenchError(f"{outcome.profile.name!r} is not the name of a hardware profile")
        if not outcome.file.endswith(".py") or not Path(outcome.file).stem.strip("."):
            raise RecbenchError(f"{outcome.file!r} is not a test file")
        for finding in outcome.findings:
            entries = (updated_entry(finding.series.launches, None, own) for own in (False, True))
            for entry in filter(None, entries):
                parse(
                    render(BaselineFile({"its entry": entry})).encode("utf-8", "backslashreplace")
                )
    except (RecbenchError, ValueError, TypeError, KeyError) as error:
        raise RecbenchError(f"{outcome.id} cannot be stored: {error}") from None
