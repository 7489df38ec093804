"""How a test ended on its ranks, as plain data."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from pytest_recbench.launch.referee import Trouble
from pytest_recbench.launch.team import Launch

# torch prints this when the memory pass frees a tensor from before it. That is allowed for.
_OUR_NOISE = re.compile(r"^.*Memory block of unknown size was allocated before.*\n?", re.MULTILINE)
# Frames below the test, which say nothing about where it is stuck.
_MACHINERY = re.compile(
    r'^  File ".*/(_pytest|pluggy|execnet|xdist|pytest_recbench/(launch|hooks|rank))/.*\n'
    r'|^  File "(<frozen runpy>|<string>|.*/pytest/__main__\.py|.*/bin/pytest)".*\n'
    r'|^  File ".*/pytest_recbench/plugin\.py".*\n|^Extension modules: .*\n?',
    re.MULTILINE,
)


@dataclass
class Ending:
    """Anything but a pass."""

    outcome: str  # failed, skipped, xfailed or exit
    when: str
    text: str
    report: dict[str, Any] | None = None  # a rank's own report, with its traceback
    rank: int | None = None
    details: str = ""


@dataclass
class Conclusion:
    ending: Ending | None = None
    outcome: str | None = None  # a BenchmarkOutcome as JSON
    sections: list[tuple[str, str, str]] = field(default_factory=list)  # when, key, text
    warnings: list[dict[str, Any]] = field(default_factory=list)
    properties: list[list[Any]] = field(default_factory=list)

    @classmethod
    def of_launch(cls, launch: Launch) -> Conclusion:
        sections = [
            (when, f"{key} (rank {rank})", cleaned)
            for rank, when, key, text in sorted(launch.sections, key=lambda section: section[0])
            if (cleaned := _OUR_NOISE.sub("", text))
        ]
        ending = _ending(launch, launch.culprit) if launch.culprit else None
        return cls(ending, None, sections, launch.warnings, launch.properties)


def _ending(launch: Launch, culprit: Trouble) -> Ending:
    stacks = "".join(
        f"\n\nStack of rank {rank}:\n{_MACHINERY.sub('', stack).strip()}"
        for rank, stack in sorted(launch.stacks.items())
    )
    if culprit.kind in ("crashed", "timeout", "mismatch"):
        return Ending("failed", culprit.when, culprit.text + stacks)
    lines = [f"rank {culprit.rank} failed first, in {culprit.when}; its traceback is above."]
    if culprit.is_consequence:
        lines.append("It lost a peer, which did not join all of its collectives:")
        lines.append(launch.states)
    for other in launch.troubles:
        if other is not culprit and not other.is_consequence:
            cause = other.text.partition("\n")[0]
            lines.append(f"rank {other.rank} {other.kind} in {other.when}: {cause}")
    details = "\n".join(lines) + stacks
    return Ending(culprit.kind, culprit.when, culprit.text, culprit.report, culprit.rank, details)
