"""Known answers on the real clock, on CPU and, where there is one, on a GPU. Plain torch only."""

import statistics
import time

import pytest
import torch

from pytest_recbench import perf_benchmark


def busy_wait(milliseconds):
    end = time.perf_counter() + milliseconds / 1000
    while time.perf_counter() < end:
        pass


def check(what, measured, expected, within):
    print(f"{what}: {measured:,.4f}, {measured / expected - 1:+.2%} from {expected:,.4f}")
    assert measured == pytest.approx(expected, rel=within)


def medians(recbench, milliseconds, samples):
    """Of five measurements: one pause of a virtual machine takes several percent off a QPS."""
    results = [recbench(busy_wait, milliseconds, samples=samples, name=str(n)) for n in range(5)]
    return [statistics.median(r[name] for r in results) for name in ("latency_p50_ms", "qps")]


@perf_benchmark(device="cpu")
def test_ranks_of_10_and_30_ms(recbench, multi_gpu):
    p50, qps = medians(recbench, (10, 30)[multi_gpu.rank], samples=100)
    check("p50 ms", p50, 30, within=0.05)
    check("QPS", qps, 200 / 0.03, within=0.05)


@perf_benchmark(device="cpu")
@pytest.mark.parametrize("milliseconds", [1, 10])
def test_busy_wait(recbench, milliseconds):
    p50, qps = medians(recbench, milliseconds, samples=1)
    check("p50 ms", p50, milliseconds, within=0.02)
    check("QPS", qps, 2000 / milliseconds, within=0.02)


@perf_benchmark(world_size=1, device="cpu")
def test_our_own_cost(recbench):
    microseconds = 1e6 / recbench(lambda: None, samples=1).qps
    print(f"an empty step: {microseconds:.3f} µs")
    assert microseconds < 1


@perf_benchmark(world_size=1, device="cuda")
@pytest.mark.parametrize("cycles", [2_000_000, 20_000_000])
def test_gpu_work_against_the_hosts_clock(recbench, cycles):
    result = recbench(torch.cuda._sleep, cycles)
    started = time.perf_counter()
    for _ in range(100):
        torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    check("p50 ms", result.latency_p50_ms, (time.perf_counter() - started) * 10, within=0.02)
