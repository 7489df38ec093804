import itertools

import pytest
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from pytest_recbench.torchrec import reshard

TABLES = [EmbeddingBagConfig(10_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]


@pytest.mark.parametrize("ids", ["uniform", pytest.param("power_law", marks=pytest.mark.slow)])
@pytest.mark.parametrize("sharding", ["table_wise", "column_wise"])
def test_resharding(recbench, sharded_module, vbkjt_batch, sharding, ids):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), sharding)
    batch = vbkjt_batch(TABLES, distribution=ids, variable=False)
    steps = itertools.count(1)

    def train(batch):
        model(batch).values().sum().backward()

    def train_and_move(batch):
        train(batch)
        if next(steps) % 5 == 0:
            reshard(model)

    # Each move shifts all shards by one rank, so two ranks are back after two moves.
    recbench(reshard, model, name="move", period=2, window=4)
    variants = {"still": train, "moving": train_and_move}
    recbench.compare(variants, batch, period={"moving": 10}, min_qps_ratio=0.15, window=10)
