"""Pure decisions about where a test runs: the device, the backend, and a seat for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_recbench.errors import RecbenchError
from pytest_recbench.hooks.marker import Spec
from pytest_recbench.hooks.options import Settings
from pytest_recbench.judge.profile import Profile
from pytest_recbench.launch.machine import Gpu, Machine


class CannotRunHere(Exception):
    """The test needs hardware that is missing, and skips."""


class Site(NamedTuple):
    """A machine, and the ranks that run on it."""

    machine: Machine
    ranks: tuple[int, ...]


class Demand(NamedTuple):
    """What one site must lease."""

    ranks: int
    threads: int
    cores: int
    gpus: int


class Seat(NamedTuple):
    cpus: list[int]
    gpu: str | None


@dataclass(frozen=True)
class Placement:
    sites: tuple[Site, ...]
    profile: Profile
    timed: bool
    notes: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return sum(len(site.ranks) for site in self.sites)

    def demand(self, site: Site) -> Demand:
        machine, ranks, threads = site.machine, len(site.ranks), self.profile.threads
        cores, gpus = ranks * threads, 0
        if self.profile.device == "cuda":
            gpus = min(ranks, len(machine.gpus))
            # NCCL and autograd bring threads of their own, so a GPU comes with its share of cores.
            cores = max(cores, len(machine.cores) * gpus // len(machine.gpus))
        return Demand(ranks, threads, min(cores, len(machine.cores)) if self.timed else 0, gpus)


def place(spec: Spec, settings: Settings, sites: Sequence[Site], nodes: int = 1) -> Placement:
    notes = []
    short = next((site for site in sites if len(site.machine.gpus) < len(site.ranks)), None)
    shared = bool(short) and settings.share_gpus and all(site.machine.gpus for site in sites)
    wanted = settings.device if spec.device == "auto" else spec.device
    if spec.device == "cuda" and settings.device == "cpu":
        raise CannotRunHere('it asks for device="cuda", and --recbench-device=cpu was given')
    if spec.device == "cpu" and settings.device == "cuda":
        notes.append('Ran on CPU despite --recbench-device=cuda: the marker has device="cpu".')
    device = "cpu" if wanted == "cpu" or (short and not shared) else "cuda"
    if short and device == "cpu" and wanted != "cpu":
        gpus = len(short.machine.gpus)
        lack = f"{len(short.ranks)} rank(s) need a GPU each, and {gpus} can be seen"
        lack += " (--recbench-share-gpus lets ranks share)" if gpus else ""
        if settings.device == "cuda":
            raise RecbenchError(f"--recbench-device=cuda was given, but {lack}")
        if wanted == "cuda":
            raise CannotRunHere(f'it asks for device="cuda": {lack}')
        notes.append(f"Ran on CPU with Gloo: {lack}.")
    shared = shared and device == "cuda"
    if shared:
        notes.append("Ranks shared a GPU, over Gloo.")
    crowded = [site for site in sites if len(site.ranks) * spec.threads > site.machine.cpu_count]
    for machine, ranks in crowded[:1]:
        notes.append(
            f"More ranks than cores (oversubscribed): {len(ranks)} rank(s) of {spec.threads} "
            f"thread(s) took turns on {machine.cpu_count} core(s)."
        )
    machines = [site.machine for site in sites]
    if device == "cuda":
        models = {gpu.model for machine in machines for gpu in machine.gpus}
        count = sum(len(machine.gpus) for machine in machines)
    else:
        models = {machine.cpu_model for machine in machines}
        count = sum(machine.cpu_count for machine in machines)
    profile = Profile(
        device,
        "nccl" if device == "cuda" and not shared else "gloo",
        " + ".join(sorted(models)),
        count,
        spec.threads,
        bool(crowded),
        shared,
        nodes,
        settings.profile,
    )
    return Placement(tuple(sites), profile, spec.timed, tuple(notes))


def seats(demand: Demand, cores: Sequence[tuple[int, ...]], gpus: Sequence[Gpu]) -> list[Seat]:
    """Deal leased cores and GPUs out to the ranks. With no cores, the ranks are not pinned."""
    ranks, threads = demand.ranks, demand.threads
    if len(cores) >= ranks * threads:
        share = len(cores) // ranks
        cpus = [
            [cpu for core in cores[rank * share : (rank + 1) * share] for cpu in core]
            for rank in range(ranks)
        ]
    elif logical := [cpu for core in cores for cpu in core]:
        cpus = [
            sorted({logical[(rank * threads + thread) % len(logical)] for thread in range(threads)})
            for rank in range(ranks)
        ]
    else:
        cpus = [[] for _ in range(ranks)]
    return [
        Seat(cpus[rank], gpus[rank % len(gpus)].token if gpus else None) for rank in range(ranks)
    ]
