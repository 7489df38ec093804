"""Our TorchRec side against its peers, in the same run."""

import statistics
import time

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from pytest_recbench import perf_benchmark

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(8)]
ROUNDS = 15


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


@pytest.mark.parametrize("variable", [True, False])
@pytest.mark.parametrize(("size", "pooling"), [(32_768, 10), (262_144, 1)])
def test_generating_a_batch(vbkjt_batch, size, pooling, variable):
    def generate():
        return vbkjt_batch(TABLES, size, pooling=pooling, variable=variable)

    ids = len(generate().values())
    ratio = statistics.median(
        timed(generate)[1] / timed(lambda: torch.randint(50_000, (ids,)))[1] for _ in range(ROUNDS)
    )
    print(f"{ids:,} ids take {ratio:.2f} times as long as torch.randint")
    assert ids >= 10**6 and ratio <= 3


@perf_benchmark(device="cpu")
def test_against_torchrecs_benchmark_func(recbench, sharded_module, vbkjt_batch, multi_gpu):
    from torchrec.distributed.benchmark.base import benchmark_func

    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "table_wise")
    batch = vbkjt_batch(TABLES, pooling=20, variable=False)

    def theirs():
        result = benchmark_func(
            name="lookup",
            rank=multi_gpu.rank,
            world_size=multi_gpu.world_size,
            func_to_benchmark=lambda inputs: model(inputs[0]).wait(),
            bench_inputs=[batch],
            prof_inputs=[],
            benchmark_func_kwargs={},
            num_profiles=0,
            num_benchmarks=100,
            profile_dir="",
            device_type="cpu",
        )
        return result.runtime_percentile(50, device="cpu").item()

    rounds = []
    with torch.no_grad():
        for number in range(ROUNDS):
            ours, our_wall = timed(lambda: recbench(model, batch, name=str(number), steps=100))  # noqa: B023
            multi_gpu.barrier()
            latency, their_wall = timed(theirs)
            own = ours.ranks[multi_gpu.rank].latency_p50_ms
            rounds.append((ours.latency_p50_ms, own, our_wall, latency, their_wall))
    stacked, own, our_wall, latency, their_wall = map(statistics.median, zip(*rounds, strict=True))
    print(f"recbench: p50 {stacked:.2f} ms, this rank's own {own:.2f} ms, wall {our_wall:.2f} s")
    print(f"benchmark_func: p50 {latency:.2f} ms, wall {their_wall:.2f} s")
    assert own == pytest.approx(latency, rel=0.25)
