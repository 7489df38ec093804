"""Cores and GPUs, held against every other pytest process on the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from filelock import Timeout

from pytest_recbench._core.clock import Clock
from pytest_recbench._core.files import machine_lock
from pytest_recbench._core.resources import Allocation, Demand, Machine
from pytest_recbench._launch.placement import allocate
from pytest_recbench.errors import RecbenchError

_POLL_SECONDS = 0.02

_Resource = TypeVar("_Resource")
_Pool = Mapping[_Resource, Sequence[str]]  # each resource, and the names of its locks


@contextlib.contextmanager
def lease(
    machine: Machine, demand: Demand, on_wait: Callable[[], None]
) -> Iterator[list[Allocation]]:
    # The last cores first: the kernel gives the first ones the most interrupts.
    core_pool = {core: [f"cpu-{cpu}" for cpu in core] for core in reversed(machine.cores)}
    gpu_pool = {gpu: [f"gpu-{gpu.uuid}"] for gpu in machine.gpus}
    # Whoever is first in a queue keeps what it has got while it waits for the rest, so a wide
    # test is not starved by narrow ones. Runs on disjoint devices share no queue.
    wanted = [*(core_pool.values() if demand.cores else ())]
    wanted += gpu_pool.values() if demand.gpus else ()
    queues = sorted(f"queue-{name}" for names in wanted for name in names)
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as in_queue:
            for queue in queues:
                _take({queue: [queue]}, 1, in_queue, on_wait)
            gpus = _take(gpu_pool, demand.gpus, held, on_wait)
            cores = _take(core_pool, demand.cores, held, on_wait)
        gpus.sort(key=machine.gpus.index)
        yield allocate(demand, sorted(cores) if machine.can_pin else [], gpus)


def _take(
    pool: _Pool[_Resource], count: int, held: contextlib.ExitStack, on_wait: Callable[[], None]
) -> list[_Resource]:
    taken: list[_Resource] = []
    while True:
        for resource, names in pool.items():
            if len(taken) < count and resource not in taken and _try_locks(names, held):
                taken.append(resource)
        if len(taken) == count:
            return taken
        on_wait()
        Clock.sleep(_POLL_SECONDS)


def _try_locks(names: Sequence[str], held: contextlib.ExitStack) -> bool:
    with contextlib.ExitStack() as attempt:
        try:
            for name in names:
                attempt.enter_context(machine_lock(name).acquire(timeout=0))
        except Timeout:
            return False
        except OSError as error:
            raise RecbenchError(
                f"cannot lease a device: {error}. Set RECBENCH_LOCK_DIR to a writable folder."
            ) from None
        held.enter_context(attempt.pop_all())
    return True
