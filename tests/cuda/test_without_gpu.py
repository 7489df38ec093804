"""The CUDA side against a model of a GPU's queue, with the signatures of torch's own functions.

This checks our use of the interface. Only test_on_gpu.py checks the hardware.
"""

import json
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from pytest_recbench._core.clock import Clock
from pytest_recbench._ipc.rank_config import LaunchOptions
from pytest_recbench._launch.machine import this_machine
from pytest_recbench._measure.devices.cuda import CudaDevice
from pytest_recbench._measure.passes import Counts, Passes
from pytest_recbench._measure.step import Step
from pytest_recbench._measure.workload import Workload

MS, MB = 10**6, 2**20


class Queue:
    """Work is queued in no time, and the host's clock catches up only when it synchronises."""

    def __init__(self):
        self.host = self.device = self.side_stream = 0
        self.synchronisations = 0
        self.held, self.peak = 10 * MB, 999 * MB

    def launch(self, milliseconds, megabytes=0):
        self.device = max(self.device, self.host) + milliseconds * MS
        self.peak = max(self.peak, self.held + megabytes * MB)

    def launch_aside(self, milliseconds):
        self.side_stream = max(self.side_stream, self.host) + milliseconds * MS

    def synchronize(self, device):
        self.synchronisations += 1
        self.host = max(self.host, self.device, self.side_stream)

    def event(self, enable_timing):
        assert enable_timing
        event = SimpleNamespace()
        event.record = lambda stream: setattr(event, "at", max(self.device, self.host))

        def elapsed_time(end):
            assert end.at <= self.host, "CUDA refuses to read an event that is still queued"
            return (end.at - event.at) / MS

        event.elapsed_time = elapsed_time
        return event


@pytest.fixture
def queue(monkeypatch):
    queue = Queue()
    behaviours = {
        "set_device": lambda device: None,
        "synchronize": queue.synchronize,
        "current_stream": lambda device: "stream",
        "reset_peak_memory_stats": lambda device: setattr(queue, "peak", queue.held),
        "max_memory_allocated": lambda device: queue.peak,
        "max_memory_reserved": lambda device: 64 * MB,
        "memory_stats": lambda device: {"num_alloc_retries": 3},
    }
    for name, behaviour in behaviours.items():
        checked = mock.create_autospec(getattr(torch.cuda, name), side_effect=behaviour)
        monkeypatch.setattr(torch.cuda, name, checked)
    monkeypatch.setattr(torch.cuda, "Event", queue.event)
    monkeypatch.setattr(Clock, "now_ns", lambda: queue.host)
    return queue


def measure(function, **options):
    alone = mock.Mock(agree=lambda topic, value=None: [value])
    step = Step(function, (), 100, None, None, None)
    counts = Counts(warmup=0, steps=200, min_steps=1, smoke=False)
    return Passes(CudaDevice(0), alone, Workload(), LaunchOptions(**options)).run(
        {None: step}, counts, memory=True
    )[0]


def test_the_profile_reads_events_only_after_the_device_has_finished(queue):
    breakdown = measure(lambda: (queue.launch(2), torch.ones(2)), explains=True).breakdown
    assert [(part.name, part.calls) for part in breakdown.parts] == [("aten::ones", 1)]
    assert breakdown.held_mb == (10,)


def test_a_memory_snapshot_is_written_while_the_history_is_on(queue, monkeypatch, tmp_path):
    calls = mock.Mock()
    for name in ("_record_memory_history", "_dump_snapshot"):
        checked = mock.create_autospec(getattr(torch.cuda.memory, name))
        calls.attach_mock(checked, name)
        monkeypatch.setattr(torch.cuda.memory, name, checked)
    with CudaDevice(0).recording_memory(tmp_path / "new" / "a.pickle"):
        assert len(calls.mock_calls) == 1
    assert calls.mock_calls[1:] == [
        mock.call._dump_snapshot(f"{tmp_path}/new/a.pickle"),
        mock.call._record_memory_history(enabled=None),
    ]


def test_queued_work_is_timed_by_events_without_a_wait_after_each_step(queue):
    measurement = measure(lambda: queue.launch(2, megabytes=5))
    result, rank = measurement.result, measurement.result.ranks[0]
    assert (result.latency_p50_ms, result.qps, result.memory_peak_mb) == (2, 50_000, 15)
    assert (rank.device_time_ms, rank.memory_reserved_mb, rank.allocator_retries) == (2, 64, 0)
    assert queue.synchronisations < 40
    assert measurement.notes == ()


def test_work_on_another_stream_is_in_the_qps_and_the_gap_is_said(queue):
    measurement = measure(lambda: queue.launch_aside(2))
    assert measurement.result.qps == 50_000
    assert "other CUDA streams" in measurement.notes[0]


def test_a_step_that_never_uses_the_gpu_is_said(queue):
    queue.held = 0
    assert "holds no tensor on the GPU" in measure(lambda: None).notes[0]


def test_gpus_keep_their_spelling_in_cuda_visible_devices(monkeypatch):
    answer = json.dumps([["H100", "aa"], ["H100", "bb"]])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-bb")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=f"noise\n{answer}")
    )
    assert this_machine(wants_gpus=True).gpus == (("H100", "aa", "5"), ("H100", "bb", "GPU-bb"))
