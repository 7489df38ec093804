"""Runs the passes over one step, or over several in turns, and stacks what the ranks saw."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from pytest_recbench._aggregate.breakdown import RankBreakdown, stack_breakdowns
from pytest_recbench._aggregate.ranks import (
    drift,
    medians_by_turn,
    slowest_steps,
    stack_machine,
    stack_ranks,
    thinned_ms,
)
from pytest_recbench._core.serialize import from_plain, to_plain
from pytest_recbench._ipc.messages import Trace
from pytest_recbench._ipc.peers import Peers
from pytest_recbench._ipc.rank_config import LaunchOptions
from pytest_recbench._measure import adapters, conditions, torch_internals
from pytest_recbench._measure.breakdown import ROUNDS, BreakdownRecorder
from pytest_recbench._measure.devices.base import Device
from pytest_recbench._measure.exact import exact_figures
from pytest_recbench._measure.machine_probe import MachineProbe
from pytest_recbench._measure.step import Step
from pytest_recbench._measure.timing import Timer, time_in_turns
from pytest_recbench._measure.turns import Turns
from pytest_recbench._measure.workload import Workload
from pytest_recbench._report.trace_file import measurement_prefix
from pytest_recbench.results import Measurement, RankSample

_NOTABLE_DRIFT = 0.3


@dataclass(frozen=True)
class Counts:
    warmup: int | None
    steps: int | None
    min_steps: int
    smoke: bool


@dataclass(frozen=True)
class Passes:
    device: Device
    peers: Peers
    workload: Workload
    options: LaunchOptions = field(default_factory=LaunchOptions)
    cpus: Sequence[int] = ()

    def run(
        self, steps: Mapping[str | None, Step], counts: Counts, memory: bool
    ) -> list[Measurement]:
        profiling = self.peers.agree(_topic(steps, counts), torch_internals.is_profiler_on())
        notes = []
        if memory and self.device.needs_profiler_for_memory and any(profiling):
            memory = False
            notes.append("Memory was not measured: that needs torch's profiler, which was in use.")
        timers = {
            name: Timer(step, self.device, self.peers, self.options.is_paired)
            for name, step in steps.items()
        }
        exact: dict[str | None, dict[str, float]] = {name: {} for name in steps}
        turns = self._turns("timing", steps)
        if not counts.smoke:
            for name, step in steps.items():
                exact[name] = exact_figures(step, self.device, self.peers, memory)
            self.peers.announce("warming up")
            turns.take()
            for timer in timers.values():
                timer.warm_up(counts.warmup)

        self.peers.announce("timing")
        compilations, counters = torch_internals.compilations(), self.device.counters()
        probe = MachineProbe(
            self.cpus if self.options.has_own_cpus else (), not self.options.is_paired
        )
        count = 1 if counts.smoke else counts.steps
        time_in_turns(list(timers.values()), count, counts.min_steps, turns, probe)
        risen = {name: total - counters[name] for name, total in self.device.counters().items()}
        if torch_internals.compilations() > compilations and not counts.smoke:
            notes.append(
                "torch.compile recompiled during the timed steps, and that time is in the "
                "figures. TORCH_LOGS=recompiles shows why."
            )
        samples = {name: timer.sample(exact[name] | risen) for name, timer in timers.items()}
        own = {"notes": notes, "machine": probe.figures()}
        measurements = [
            self._stack(
                name,
                steps[name],
                samples[name],
                own,
                timer.block_sizes if turns.were_shared else (),
            )
            for name, timer in timers.items()
        ]
        if self.options.explains:
            measurements = self._break_down(steps, measurements)
        if self.options.trace_prefix:
            self._trace(steps, self.options.trace_prefix)
        self.peers.announce("")
        return measurements

    def _turns(self, purpose: str, steps: Mapping[str | None, Step]) -> Turns:
        # By the first name alone, so that a `compare` that gained a variant still pairs up.
        key = f"{purpose} {next(iter(steps))!r}"
        return Turns(self.peers, self.device, key, self.options.is_paired)

    def _break_down(
        self, steps: Mapping[str | None, Step], measurements: list[Measurement]
    ) -> list[Measurement]:
        self.peers.announce("breaking the step down")
        recorders = [
            BreakdownRecorder(step, each.result["latency_p50_ms"], self.device, self.peers)
            for step, each in zip(steps.values(), measurements, strict=True)
        ]
        turns, rounds = self._turns("breaking the step down", steps), 0
        while turns.take(rounds < ROUNDS):
            rounds += 1
            for recorder in recorders:
                recorder.run_round()
        explained = []
        for recorder, measurement in zip(recorders, measurements, strict=True):
            ranks = self.peers.agree("the end of the breakdown", to_plain(recorder.result()))
            breakdown = stack_breakdowns([from_plain(RankBreakdown, rank) for rank in ranks])
            explained.append(replace(measurement, breakdown=breakdown))
        return explained

    def _trace(self, steps: Mapping[str | None, Step], prefix: str) -> None:
        from pytest_recbench._measure.trace import trace_step

        self.peers.announce("tracing")
        turns, side = self._turns("tracing", steps), "base." if self.options.is_base else ""
        turns.take()
        for name, step in steps.items():
            snapshot = (
                f"{measurement_prefix(prefix, name)}.{side}rank{self.peers.rank}.memory.pickle"
            )
            trace = trace_step(step, self.device, self.peers, Path(snapshot))
            self.peers.send(Trace(self.peers.rank, name, trace))
        turns.take(wanted=False)

    def _stack(
        self,
        name: str | None,
        step: Step,
        sample: RankSample,
        own: dict[str, Any],
        turn_sizes: Sequence[int],
    ) -> Measurement:
        plan: dict[str, Any] = {}
        for adapter in adapters.active():
            plan |= adapter.plan_of(step.lazy.sharded_modules.values())
        known = [samples for samples in step.samples if samples is not None]
        own = own | {
            "sample": vars(sample),
            "samples": statistics.fmean(known) if known == step.samples else None,
            "tracer": conditions.tracer(),
        }
        ranks = self.peers.agree("the end of the measurement", own)
        samples = [RankSample(**rank["sample"]) for rank in ranks]
        result = stack_ranks(name, self.device.torch_device.type, samples)
        all_notes = [note for rank in ranks for note in rank["notes"]]
        all_notes += _drift_notes(samples, step.cycle) + self.device.notes(samples)
        return Measurement(
            replace(result, plan=plan),
            self.workload.describe([rank["samples"] for rank in ranks]),
            self.workload.versions(has_sharded_modules=bool(plan)),
            slowed_by=next((rank["tracer"] for rank in ranks if rank["tracer"]), None),
            samples_guessed_from=step.samples_guessed_from,
            notes=tuple(dict.fromkeys(all_notes)),
            step_ms=tuple(thinned_ms(each.step_ns) for each in samples),
            turns_ms=medians_by_turn(samples, turn_sizes),
            machine=stack_machine(
                samples, [rank["machine"] for rank in ranks], torch.get_num_threads()
            ),
        )


def _topic(steps: Mapping[str | None, Step], counts: Counts) -> str:
    """Names all that must be equal on the ranks, for their steps to pair up."""
    described = []
    for name, step in steps.items():
        options = {
            "warmup": counts.warmup,
            "steps": counts.steps,
            "min_steps": counts.min_steps if counts.min_steps > 1 else None,
            "period": step.period if step.period > 1 else None,
            "inputs": len(step.samples) if len(step.samples) > 1 else None,
            "setup": "given" if step.setup else None,
        }
        given = ", ".join(f"{key}={value}" for key, value in options.items() if value is not None)
        label = "the unnamed measurement" if name is None else f"the measurement {name!r}"
        described.append(f"{label} ({given})" if given else label)
    return " and ".join(described)


def _drift_notes(samples: list[RankSample], cycle: int) -> list[str]:
    change = drift(slowest_steps(samples), cycle)
    if 1 / (1 + _NOTABLE_DRIFT) <= 1 + change <= 1 + _NOTABLE_DRIFT:
        return []
    return [
        f"Step times drifted: the steps grew {'slower' if change > 0 else 'faster'} while "
        "they were timed. Give a longer warmup=, or look for state that builds up."
    ]
