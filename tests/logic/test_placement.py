"""Devices, profiles and allocations, on described machines."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench._core.markers import Spec
from pytest_recbench._core.resources import Demand, Gpu, Machine
from pytest_recbench._launch.leases import lease
from pytest_recbench._launch.machine import cpu_model
from pytest_recbench._launch.placement import CannotRunHere, Host, allocate, place
from pytest_recbench.errors import RecbenchError


def machine(cores=16, gpus=0, tokens=None):
    tokens = tokens or [str(index) for index in range(gpus)]
    found = tuple(Gpu("NVIDIA H100 80GB", f"uuid{token}", token) for token in tokens)
    return Machine(
        "host", "AMD EPYC", tuple((cpu, cpu + cores) for cpu in range(cores)), True, found
    )


def placed(on, marker="auto", option="auto", share=False, label=None, ranks=2, **spec):
    settings = SimpleNamespace(device=option, share_gpus=share, profile=label)
    spec = Spec(**{"timed": True, "whole_body": False, "device": marker, **spec})
    return place(spec, settings, [Host(on, tuple(range(ranks)))])


@pytest.mark.parametrize(
    ("gpus", "options", "profile"),
    [
        (0, {}, "cpu-gloo-amd-epyc-32core"),
        (1, {}, "cpu-gloo-amd-epyc-32core"),
        (2, {}, "cuda-nccl-nvidia-h100-80gb-2gpu"),
        (2, {"option": "cpu"}, "cpu-gloo-amd-epyc-32core"),
        (2, {"marker": "cpu", "option": "cuda"}, "cpu-gloo-amd-epyc-32core"),
        (1, {"share": True}, "cuda-gloo-nvidia-h100-80gb-1gpu-shared"),
        (2, {"share": True}, "cuda-nccl-nvidia-h100-80gb-2gpu"),
        (0, {"share": True}, "cpu-gloo-amd-epyc-32core"),
        (0, {"threads": 17}, "cpu-gloo-amd-epyc-32core-17thread-oversubscribed"),
        (0, {"label": "ci"}, "cpu-gloo-ci"),
        (0, {"label": "cpu-gloo-ci"}, "cpu-gloo-ci"),
        (2, {"label": "ci"}, "cuda-nccl-ci"),
    ],
)
def test_device_and_profile(gpus, options, profile):
    assert placed(machine(gpus=gpus), **options).profile.name == profile


def test_missing_gpus_skip_for_the_marker_and_fail_for_the_option():
    with pytest.raises(CannotRunHere, match="--recbench-share-gpus"):
        placed(machine(gpus=1), marker="cuda")
    with pytest.raises(RecbenchError, match="torch sees 1 GPU"):
        placed(machine(gpus=1), option="cuda")


def test_a_gpu_comes_with_its_share_of_cores_and_an_untimed_test_leases_none():
    timed, untimed = placed(machine(gpus=8)), placed(machine(gpus=8), timed=False)
    assert timed.demand(timed.hosts[0]) == Demand(ranks=2, threads=1, cores=4, gpus=2)
    assert untimed.demand(untimed.hosts[0]) == Demand(ranks=2, threads=1, cores=0, gpus=2)


@given(
    on=st.builds(machine, st.integers(1, 12)), ranks=st.integers(1, 8), threads=st.integers(1, 3)
)
def test_ranks_share_a_cpu_only_when_there_are_too_few(on, ranks, threads):
    placement = placed(on, ranks=ranks, threads=threads)
    demand = placement.demand(placement.hosts[0])
    cpus = [allocation.cpus for allocation in allocate(demand, on.cores[: demand.cores], [])]
    taken = [cpu for own in cpus for cpu in own]
    assert len(cpus) == ranks
    assert all(len(own) >= min(threads, on.cpu_count) for own in cpus)
    assert placement.profile.oversubscribed or len(set(taken)) == len(taken)


def test_gpu_leases_are_by_identity_whatever_each_run_can_see(tmp_path, monkeypatch):
    class Waited(Exception):
        pass

    def refuse_to_wait():
        raise Waited

    def take(tokens, gpus):
        return lease(machine(tokens=tokens), Demand(2, 1, 0, gpus), refuse_to_wait)

    monkeypatch.setenv("RECBENCH_LOCK_DIR", str(tmp_path))
    with take(["4", "5"], 2) as first:
        with take(["5", "6", "7"], 2) as second:
            assert [allocation.gpu for allocation in first + second] == ["4", "5", "6", "7"]
        with pytest.raises(Waited), take(["5", "6"], 2):
            pass
    with take(["6"], 1) as shared:
        assert [allocation.gpu for allocation in shared] == ["6", "6"]


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz", "Intel Xeon Platinum 8375C"),
        ("AMD EPYC 7763 64-Core Processor", "AMD EPYC 7763"),
    ],
)
def test_the_cpu_model_has_no_clock_speed(line, model):
    assert cpu_model(f"processor\t: 0\nmodel name\t: {line}\ncpu MHz\t\t: 3100.1\n") == model
