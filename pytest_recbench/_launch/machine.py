"""What this run may use: cores within its affinity and quota, and the GPUs it can see."""

from __future__ import annotations

import contextlib
import json
import math
import os
import platform
import re
import subprocess
import sys

from pytest_recbench._core import linux
from pytest_recbench._core.resources import Gpu, Machine
from pytest_recbench.errors import RecbenchError

# In a process of its own: asking CUDA would break every later fork in the user's tests.
_GPU_PROBE = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
gpus = map(torch.cuda.get_device_properties, range(count))
print(json.dumps([[gpu.name, str(gpu.uuid)] for gpu in gpus]))
"""
_PROBE_SECONDS = 120


def this_machine(wants_gpus: bool) -> Machine:
    cpus = sorted(os.sched_getaffinity(0))
    quota = _cpu_quota()
    # A container with a quota shares all the host's cores with others that our leases cannot see.
    can_pin = quota is None or quota >= len(cpus)
    return Machine(
        platform.node() + linux.read("/proc/sys/kernel/random/boot_id"),
        cpu_model(linux.read("/proc/cpuinfo")),
        _physical_cores(cpus) if can_pin else tuple((cpu,) for cpu in cpus[:quota]),
        can_pin,
        _gpus() if wants_gpus else (),
    )


def cpu_model(cpuinfo: str) -> str:
    """The model without its clock speed, trade marks and filler words."""
    fields = dict(re.findall(r"^(\w[\w ]*?)\s*: *(.*)$", cpuinfo, re.MULTILINE))
    parts = (platform.machine(), fields.get("CPU implementer"), fields.get("CPU part"))
    model = fields.get("model name") or " ".join(filter(None, parts))
    noise = r"\((R|TM)\)|@?\s*[\d.]+\s*[GM]Hz|\b(CPU|Processor|\d+-Core)\b"
    return " ".join(re.sub(noise, " ", model, flags=re.IGNORECASE).split())


def _physical_cores(cpus: list[int]) -> tuple[tuple[int, ...], ...]:
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = linux.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return tuple(map(tuple, cores.values()))


def _cpu_quota() -> int | None:
    version_1 = [
        linux.read(f"/sys/fs/cgroup/cpu/cpu.cfs_{part}_us") for part in ("quota", "period")
    ]
    with contextlib.suppress(ValueError):  # "max", or no such files
        quota, period = map(int, linux.read("/sys/fs/cgroup/cpu.max").split() or version_1)
        if quota > 0:
            return math.ceil(quota / period)
    return None


def _gpus() -> tuple[Gpu, ...]:
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # device_count asks NVML where it can, which starts nothing.
    if visible == "" or not torch.backends.cuda.is_built() or not torch.cuda.device_count():
        return ()
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _GPU_PROBE],
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        raise RecbenchError(
            "torch sees GPUs, but cannot describe them. Mend that, or pass --recbench-device=cpu."
            f"\n{error.stderr or f'It did not answer in {_PROBE_SECONDS} s.'!s}"
        ) from None
    found = json.loads(probe.stdout.splitlines()[-1])
    tokens = visible.split(",") if visible else map(str, range(len(found)))
    return tuple(
        Gpu(model, uuid, token.strip()) for (model, uuid), token in zip(found, tokens, strict=False)
    )
