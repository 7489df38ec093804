"""The suite behind the files beside it. It uses every fixture. WORSE=1 makes it regress."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from pytest_recbench import perf_benchmark

WORSE = int(os.environ.get("WORSE", "0"))
TABLES = [EmbeddingBagConfig(20_000, 32, f"t{i}", feature_names=[f"f{i}"]) for i in range(3)]


@perf_benchmark(max_memory_mb=100, tolerance={"operator_calls": 0})
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_training(recbench, sharded_module, vbkjt_batch, sharding):
    tables = EmbeddingBagCollection(TABLES, device="meta")
    model = sharded_module(tables, sharding, optimizer="rowwise_adagrad")

    def step(batch):
        loss = model(batch).values().sum()
        loss.backward()
        if WORSE:
            dist.all_reduce(loss.detach())

    recbench(step, vbkjt_batch(TABLES, 128, variable=sharding == "table_wise"))


def test_named(recbench, multi_gpu):
    data = torch.ones(256, 1024, device=multi_gpu.device)
    recbench(lambda x: time.sleep(0.002 + 0.02 * WORSE), data, name="naïve #1]")
    recbench.record("hit_rate", 0.5 + multi_gpu.rank / 4, min=0.1)
    recbench.record("load_ms", 3, better="lower", kind="timing")
    recbench(lambda x: x.repeat(2 + 4 * WORSE, 1), data, name="copy", limits={"qps": {"min": 1}})


def test_variants(recbench):
    recbench.compare({"sum": torch.sum, "sort": torch.sort}, torch.rand(4096), max_ratio=10_000)


@perf_benchmark(world_size=[1, 2], samples=8)
def test_whole_body():
    torch.ones(8 + WORSE, 8).sum()


@perf_benchmark
def test_skipped():
    pytest.skip("not on this machine")
