"""Runs the passes over one step, or over several in turns, and stacks what the ranks saw."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from pytest_recbench.launch.order import Errand
from pytest_recbench.measure import conditions
from pytest_recbench.measure.breakdown import ROUNDS, Profiler
from pytest_recbench.measure.device import Device
from pytest_recbench.measure.exact import exact_figures
from pytest_recbench.measure.step import Step
from pytest_recbench.measure.surroundings import Surroundings
from pytest_recbench.measure.timing import Timer, time_in_turns
from pytest_recbench.measure.turns import Turns
from pytest_recbench.measure.workload import Workload
from pytest_recbench.plain import from_plain, to_plain
from pytest_recbench.rank.peers import Peers
from pytest_recbench.report.trace_file import measurement_prefix
from pytest_recbench.results import Measurement, RankSample
from pytest_recbench.stack.breakdown import RankProfile, stack_profiles
from pytest_recbench.stack.ranks import (
    drift,
    medians_by_turn,
    slowest_steps,
    stack_machine,
    stack_ranks,
    thinned_ms,
)

_EMPTY_GPU_MB = 0.002
_NOTABLE_DRIFT = 0.3
_NOTABLE_UNSEEN_SHARE = 0.25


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
    errand: Errand = field(default_factory=Errand)
    cpus: Sequence[int] = ()

    def run(
        self, steps: Mapping[str | None, Step], counts: Counts, memory: bool
    ) -> list[Measurement]:
        profiling = self.peers.agree(_topic(steps, counts), torch.autograd._profiler_enabled())
        notes = []
        if memory and self.device.torch_device.type == "cpu" and any(profiling):
            memory = False
            notes.append("Memory was not measured: that needs torch's profiler, which was in use.")
        timers = {
            name: Timer(step, self.device, self.peers, self.errand.is_paired)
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
        compilations, counters = conditions.compilations(), self.device.counters()
        surroundings = Surroundings(
            self.cpus if self.errand.has_own_cpus else (), not self.errand.is_paired
        )
        count = 1 if counts.smoke else counts.steps
        time_in_turns(list(timers.values()), count, counts.min_steps, turns, surroundings)
        risen = {name: total - counters[name] for name, total in self.device.counters().items()}
        if conditions.compilations() > compilations and not counts.smoke:
            notes.append(
                "torch.compile recompiled during the timed steps, and that time is in the "
                "figures. TORCH_LOGS=recompiles shows why."
            )
        samples = {name: timer.sample(exact[name] | risen) for name, timer in timers.items()}
        own = {"notes": notes, "machine": surroundings.figures()}
        measurements = [
            self._stack(
                name, steps[name], samples[name], own, timer.block_sizes * turns.were_shared
            )
            for name, timer in timers.items()
        ]
        if self.errand.explains:
            measurements = self._profile(steps, measurements)
        if self.errand.trace_prefix:
            self._trace(steps, self.errand.trace_prefix)
        self.peers.announce("")
        return measurements

    def _turns(self, purpose: str, steps: Mapping[str | None, Step]) -> Turns:
        # By the first name alone, so that a `compare` that gained a variant still pairs up.
        key = f"{purpose} {next(iter(steps))!r}"
        return Turns(self.peers, self.device, key, self.errand.is_paired)

    def _profile(
        self, steps: Mapping[str | None, Step], measurements: list[Measurement]
    ) -> list[Measurement]:
        self.peers.announce("profiling")
        profilers = [
            Profiler(step, each.result["latency_p50_ms"], self.device, self.peers)
            for step, each in zip(steps.values(), measurements, strict=True)
        ]
        turns, rounds = self._turns("profiling", steps), 0
        while turns.take(rounds < ROUNDS):
            rounds += 1
            for profiler in profilers:
                profiler.run_round()
        profiled = []
        for profiler, measurement in zip(profilers, measurements, strict=True):
            ranks = self.peers.agree("the end of the profile", to_plain(profiler.profile()))
            breakdown = stack_profiles([from_plain(RankProfile, rank) for rank in ranks])
            profiled.append(replace(measurement, breakdown=breakdown))
        return profiled

    def _trace(self, steps: Mapping[str | None, Step], prefix: str) -> None:
        from pytest_recbench.measure.trace import trace_step

        self.peers.announce("tracing")
        turns, side = self._turns("tracing", steps), "base." * self.errand.is_base
        turns.take()
        for name, step in steps.items():
            snapshot = (
                f"{measurement_prefix(prefix, name)}.{side}rank{self.peers.rank}.memory.pickle"
            )
            trace = trace_step(step, self.device, self.peers, Path(snapshot))
            self.peers.send("trace", name=name, trace=trace)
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
        if step.lazy.sharded_modules:
            from pytest_recbench.torchrec.inspection import plan_of

            plan = plan_of(step.lazy.sharded_modules.values())
        known = [samples for samples in step.samples if samples is not None]
        own = own | {
            "sample": vars(sample),
            "samples": statistics.fmean(known) if known == step.samples else None,
            "tracer": conditions.tracer(),
        }
        ranks = self.peers.agree("the end of the measurement", own)
        samples = [RankSample(**rank["sample"]) for rank in ranks]
        result = stack_ranks(name, self.device.torch_device.type, samples)
        all_notes = [note for rank in ranks for note in rank["notes"]] + _doubts(
            samples, step.cycle
        )
        return Measurement(
            replace(result, plan=plan),
            self.workload.describe([rank["samples"] for rank in ranks]),
            conditions.versions(uses_torchrec=bool(plan or self.workload.tables)),
            slowed_by=next((rank["tracer"] for rank in ranks if rank["tracer"]), None),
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


def _doubts(samples: list[RankSample], cycle: int) -> list[str]:
    doubts = []
    change = drift(slowest_steps(samples), cycle)
    if not 1 / (1 + _NOTABLE_DRIFT) <= 1 + change <= 1 + _NOTABLE_DRIFT:
        doubts.append(
            f"Step times drifted: the steps grew {'slower' if change > 0 else 'faster'} while "
            "they were timed. Give a longer warmup=, or look for state that builds up."
        )
    if any(
        "device_time_ms" in sample.figures
        and sample.timed_ns - sum(sample.step_ns)
        > max(_NOTABLE_UNSEEN_SHARE * sample.timed_ns, 1e7)
        for sample in samples
    ):
        doubts.append(
            "The latencies miss work on other CUDA streams, though QPS includes it. End the step "
            "with torch.cuda.current_stream().wait_stream(...)."
        )
    on_gpu = [each.figures for each in samples if "device_time_ms" in each.figures]
    if on_gpu and all(figures.get("memory_peak_mb", 1) < _EMPTY_GPU_MB for figures in on_gpu):
        doubts.append(
            "The step holds no tensor on the GPU, whose memory is what was measured. "
            'Use multi_gpu.device, or give the marker device="cpu".'
        )
    return doubts
