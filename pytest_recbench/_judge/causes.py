"""What changed between two breakdowns, with the likeliest cause of a regression first."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_recbench._core.metrics import METRICS
from pytest_recbench._core.text import number
from pytest_recbench.results import Breakdown, Part

_SHOWN = 5
_LEAST_SHARE_OF_STEP = 0.03
_LEAST_SHARE_OF_GROWTH = 0.12
_LEAST_MB = 0.5
_PARTS_FOR_A_SCALE = 5
# How much a part's time moves by itself: between two runs, and between neighbouring turns.
_NOISE_APART, _NOISE_IN_TURNS = 0.3, 0.1


@dataclass(frozen=True)
class Cause:
    kind: Literal["operator", "collective", "function", "straggler", "memory", "plan", "versions"]
    name: str
    detail: str
    ms: float | None = None  # added to a step, while it was broken down
    mb: float | None = None

    def __str__(self) -> str:
        label = f"{self.kind} {self.name}" if self.name else self.kind
        return f"{label}: {self.detail}"


class _Candidate(NamedTuple):
    cause: Cause
    score: float
    does_more: bool = True  # False: the same calls take longer, as after an upgrade


@dataclass(frozen=True)
class Comparison:
    now: Breakdown
    before: Breakdown
    in_turns: bool  # both were taken side by side
    has_times: bool = True  # False: they come from different hardware

    def candidates(self, regressed: Collection[str]) -> list[_Candidate]:
        """`regressed` are the metrics to explain; a candidate scores by its share in them."""
        memory = any(name.startswith("memory_") for name in regressed)
        traffic = any(name.startswith("collective_") for name in regressed)
        counts = "operator_calls" in regressed
        has_timing = any(n not in METRICS or METRICS[n].kind == "timing" for n in regressed)
        added = self._added_ms() if self.has_times else {}
        total_ms = sum(added.values())
        held = [a - b for a, b in zip(self.now.held_mb, self.before.held_mb, strict=False)]
        old = {(part.kind, part.name): part for part in self.before.parts}
        pairs = [(part, old.get((part.kind, part.name))) for part in self.now.parts]
        total_mb = max(sum(held), 0) + sum(
            _added_mb(*pair) for pair in pairs if pair[0].kind == "operator"
        )

        found = []
        for part, was in pairs:
            ms, mb = added.get(part.name, 0.0), _added_mb(part, was)
            does_more = _does_more(part, was)
            score = ms and ms / total_ms * (1 if has_timing or not regressed else 0.25)
            if part.kind == "collective" and does_more:
                score += 1.0 if traffic else 0.01
            elif part.kind == "operator" and memory and mb >= max(_LEAST_MB, 0.1 * total_mb):
                score += mb / total_mb
            elif part.kind == "operator" and counts and (not was or part.calls > was.calls):
                score += 0.5
            if score:
                found.append(_Candidate(self._cause(part, was, ms), score, does_more))
        if waiting := added.get("", 0.0):
            detail = f"+{number(waiting)} ms a step of waiting on every rank, for the same calls"
            found.append(
                _Candidate(Cause("collective", "", detail, waiting), waiting / total_ms, False)
            )
        if memory and max(held, default=0) >= _LEAST_MB:
            rank = held.index(max(held))
            detail = (
                f"rank {rank} holds {number(max(held))} MB more between steps, "
                "as in weights, optimizer state or a cache"
            )
            cause = Cause("memory", "", detail, mb=max(held))
            found.append(_Candidate(cause, max(sum(held), max(held)) / max(total_mb, max(held))))
        found.sort(key=lambda candidate: -candidate.score)
        return self._with_straggler(found) if self.has_times else found

    @property
    def scale(self) -> float:
        """How much slower the parts have become in general, which is the machine's doing."""
        least = 0.005 * _step_ms(self.before)
        old = {part.name: part for part in self.before.parts if part.ms > least}
        ratios = [
            part.ms / old[part.name].ms
            for part in self.now.parts
            if part.name in old and part.calls == old[part.name].calls
        ]
        return statistics.median(ratios) if len(ratios) >= _PARTS_FOR_A_SCALE else 1.0

    @property
    def _least_ms(self) -> float:
        before, now = _step_ms(self.before), _step_ms(self.now)
        return max(_LEAST_SHARE_OF_STEP * before, _LEAST_SHARE_OF_GROWTH * (now - before), 1e-4)

    @property
    def _noise(self) -> float:
        return _NOISE_IN_TURNS if self.in_turns else _NOISE_APART

    def _added_ms(self) -> dict[str, float]:
        """By name, for the parts that stand out. Waiting that none explains has the name ""."""
        scale, added = self.scale, {}
        old = {part.name: part for part in self.before.parts}
        names = {part.name for part in self.now.parts}
        gone = [p for p in self.before.parts if p.kind == "function" and p.name not in names]
        busier = []
        for part in self.now.parts:
            was = old.get(part.name)
            if part.kind == "collective":
                busier += [part] if _does_more(part, was) else []
            elif was:
                ms = max(part.ms - was.ms * scale, part.worst_ms - was.worst_ms * scale)
                if part.calls > was.calls or ms > self._noise * was.worst_ms * scale:
                    added[part.name] = ms
            elif not (part.kind == "function" and _was_renamed(part, gone, scale)):
                unlisted = self.before.least_ms if part.kind == "function" else 0
                added[part.name] = part.worst_ms - unlisted
        # The rank that waits least waits for the network alone. The others also wait for it.
        waited = min(self.before.wait_ms) * scale
        waiting = min(self.now.wait_ms) - waited
        for part in busier:
            added[part.name] = waiting / len(busier)
        if not busier and waiting > 2 * self._noise * waited:
            added[""] = waiting
        return {name: ms for name, ms in added.items() if ms >= self._least_ms}

    def _with_straggler(self, found: list[_Candidate]) -> list[_Candidate]:
        scale = self.scale
        growth = [
            a - b * scale for a, b in zip(self.now.work_ms, self.before.work_ms, strict=False)
        ]
        if len(growth) < 2:
            return found
        rank = growth.index(max(growth))
        others = statistics.median(growth[:rank] + growth[rank + 1 :])
        lead = growth[rank] - max(others, 0)
        least = max(self._least_ms, self._noise * self.before.work_ms[rank] * scale)
        if lead < max(least, 0.7 * growth[rank]):
            return found
        own = {p.name for p in self.now.parts if p.worst_rank == rank and p.kind != "collective"}
        place = next((n for n, s in enumerate(found) if s.cause.ms and s.cause.name in own), None)
        detail = (
            f"its own work grew by {number(growth[rank])} ms a step, and the others wait for it"
        )
        if place is not None:
            detail += f"; most of that is in {found[place].cause.name}"
        straggler = _Candidate(Cause("straggler", f"rank {rank}", detail, growth[rank]), 0)
        place = len(found) if place is None else place
        return [*found[:place], straggler, *found[place:]]

    def _cause(self, part: Part, was: Part | None, ms: float) -> Cause:
        facts = [f"+{number(ms)} ms a step"] if ms else []
        if was is None:
            facts.append(_calls(part) + ("" if part.kind == "function" else " (none before)"))
        elif part.calls != was.calls:
            facts.append(f"{_calls(part)} ({number(was.calls)} before)")
        else:
            facts.append(f"the same {_calls(part)}")
        mb = _added_mb(part, was)
        if mb >= _LEAST_MB or (mb and part.kind == "collective"):
            verb = "sends" if part.kind == "collective" else "allocates"
            facts.append(f"{verb} {number(mb)} MB more")
        return Cause(
            part.kind, part.name, ", ".join([*facts, *_site(part)]), ms or None, mb or None
        )


def rank_causes(
    comparison: Comparison | None, regressed: Collection[str], context: Mapping[str, Sequence[str]]
) -> tuple[Cause, ...]:
    """`context` has the differences in "plan" and in "versions". Empty: nothing stands out."""
    candidates = comparison.candidates(regressed) if comparison else []
    causes = [candidate.cause for candidate in candidates]
    if versions := context.get("versions"):
        # An upgrade is the root of calls that merely got slower, but hardly of new ones.
        place = next((n for n, each in enumerate(candidates) if not each.does_more), len(causes))
        causes.insert(min(place, _SHOWN - 2), Cause("versions", "", "; ".join(versions)))
    if plan := context.get("plan"):
        more = f"; and {len(plan) - 1} more" if len(plan) > 1 else ""
        causes.insert(0, Cause("plan", "", plan[0] + more))
    return tuple(causes[:_SHOWN])


def largest_parts(breakdown: Breakdown, by_memory: bool) -> tuple[Cause, ...]:
    """For a step that has nothing to be compared with."""
    if by_memory:
        held = max(breakdown.held_mb)
        causes = [Cause("memory", "", f"a rank holds {number(held)} MB between steps", mb=held)]
        for part in breakdown.parts:
            if part.kind == "operator" and part.mb >= _LEAST_MB:
                detail = ", ".join([f"allocates {number(part.mb)} MB a step", *_site(part)])
                causes.append(Cause(part.kind, part.name, detail, mb=part.mb))
        return tuple(sorted(causes, key=lambda cause: -(cause.mb or 0))[:_SHOWN])
    waiting = min(breakdown.wait_ms)
    causes = [Cause("collective", "", f"{number(waiting)} ms a step of waiting", waiting)]
    for part in breakdown.parts:
        if part.kind != "collective":
            facts = [f"{number(part.worst_ms)} ms a step", _calls(part), *_site(part)]
            causes.append(Cause(part.kind, part.name, ", ".join(facts), part.worst_ms))
    timed = [cause for cause in causes if cause.ms]
    return tuple(sorted(timed, key=lambda cause: -(cause.ms or 0))[:_SHOWN])


def _step_ms(breakdown: Breakdown) -> float:
    return max(map(sum, zip(breakdown.work_ms, breakdown.wait_ms, strict=True)))


def _does_more(part: Part, was: Part | None) -> bool:
    return was is None or part.calls > was.calls or part.mb > was.mb * 1.02


def _added_mb(part: Part, was: Part | None) -> float:
    return max(0.0, round(part.mb - (was.mb if was else 0), 3))


def _was_renamed(part: Part, gone: Sequence[Part], scale: float) -> bool:
    return any(
        other.calls == part.calls and abs(part.ms - other.ms * scale) <= _NOISE_APART * part.ms
        for other in gone
    )


def _calls(part: Part) -> str:
    return "1 call" if part.calls == 1 else f"{number(part.calls)} calls"


def _site(part: Part) -> Iterator[str]:
    if part.site:
        yield f"{'at' if part.kind == 'function' else 'in'} {part.site}"
