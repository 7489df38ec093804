"""What the fixtures of one rank share, starting with its process group."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pytest_recbench.hooks.marker import Spec
from pytest_recbench.launch.order import RankOrder
from pytest_recbench.measure.cpu import CpuDevice
from pytest_recbench.measure.cuda import CudaDevice
from pytest_recbench.measure.device import Device
from pytest_recbench.measure.passes import Passes
from pytest_recbench.measure.recbench import Recbench
from pytest_recbench.measure.workload import Workload
from pytest_recbench.rank.peers import BACKEND_TIMEOUT, Peers
from pytest_recbench.rank.place import MultiGpu


class RankContext:
    def __init__(self, order: RankOrder, spec: Spec, peers: Peers, smoke: bool) -> None:
        self.peers = peers
        self.device: Device = CudaDevice(order.gpu_index) if order.device == "cuda" else CpuDevice()
        self.workload = Workload()
        passes = Passes(self.device, peers, self.workload, order.errand, order.cpus)
        self.recbench = Recbench(spec, passes, smoke)
        peers.store = _store(order)
        options: dict[str, Any] = {}
        if order.backend == "nccl":
            options["device_id"] = self.device.torch_device  # connects now, not in the first step
        dist.init_process_group(
            order.backend,
            store=peers.store,
            rank=order.rank,
            world_size=order.world_size,
            timeout=BACKEND_TIMEOUT,
            **options,
        )
        assert dist.group.WORLD is not None
        self.place = MultiGpu(
            order.rank,
            order.local_rank,
            order.world_size,
            order.local_world_size,
            self.device.torch_device,
            order.backend,
            dist.group.WORLD,
            Path(order.shared_path),
            self._barrier,
        )

    def _barrier(self) -> None:
        self.device.synchronize()
        if self.recbench.is_measuring:
            self.peers.line_up()
        else:
            self.peers.agree("multi_gpu.barrier()")


def _store(order: RankOrder) -> dist.Store:
    store: dist.Store
    if order.store.startswith("/"):
        # Gloo would look up the host's name, which is slow or fails on some machines.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(order.store, -1)
        store.set_timeout(BACKEND_TIMEOUT)
        return store
    address, _, prefix = order.store.partition("/")
    host, _, port = address.rpartition(":")
    return dist.PrefixStore(prefix, dist.TCPStore(host, int(port), timeout=BACKEND_TIMEOUT))
