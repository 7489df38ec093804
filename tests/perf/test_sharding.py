import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from pytest_recbench import perf_benchmark

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]


@perf_benchmark(max_memory_mb=400)
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_lookup(recbench, sharded_module, vbkjt_batch, sharding):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), sharding)
    with torch.no_grad():
        recbench(model, vbkjt_batch(TABLES, variable=False))


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_training(recbench, sharded_module, vbkjt_batch, sharding):
    tables = EmbeddingBagCollection(TABLES, device="meta")
    model = sharded_module(tables, sharding, optimizer=("rowwise_adagrad", {"lr": 0.05}))
    batch = vbkjt_batch(TABLES, variable=False)
    recbench(lambda batch: model(batch).values().sum().backward(), batch)


@perf_benchmark(world_size=1, device="cpu")
def test_int8_inference(recbench, sharded_module, vbkjt_batch):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "table_wise", "quant")
    recbench(model, vbkjt_batch(TABLES, variable=False))
