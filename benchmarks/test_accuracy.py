"""Known answers on the real clock, on whichever device the machine has. Plain torch only."""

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


def test_ranks_of_10_and_30_ms(recbench, multi_gpu):
    result = recbench(busy_wait, (10, 30)[multi_gpu.rank], samples=100)
    check("p50 ms", result.latency_p50_ms, 30, within=0.05)
    check("QPS", result.qps, 200 / 0.03, within=0.05)


@pytest.mark.parametrize("milliseconds", [1, 10])
def test_busy_wait(recbench, milliseconds):
    result = recbench(busy_wait, milliseconds, samples=1)
    check("p50 ms", result.latency_p50_ms, milliseconds, within=0.02)
    check("QPS", result.qps, 2000 / milliseconds, within=0.02)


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
