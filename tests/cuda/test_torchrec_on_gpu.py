"""TorchRec on GPUs, with MPZCH's training path, which no CPU can run."""

import copy

import pytest
import torch

pytest.importorskip("torchrec")

import tiny
from pytest_recbench import perf_benchmark
from pytest_recbench.torchrec import fill_zch, record_zch_rates, zch_collection

pytestmark = pytest.mark.multi_gpu(world_size=[1, 2], device="cuda")


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise", "data_parallel"])
def test_a_variable_batch_gives_the_output_of_its_expansion(sharded_module, vbkjt_batch, sharding):
    reference = tiny.bags()
    model = sharded_module(copy.deepcopy(reference), sharding)
    batch = vbkjt_batch(reference, 8)
    expected = reference(vbkjt_batch.expand(batch).to(torch.device("cpu")))
    tiny.assert_close(tiny.flat(model(batch)).cpu(), expected)


@perf_benchmark(warmup=0, steps=5)
def test_mpzch_inserts_while_it_trains(recbench, sharded_module, vbkjt_batch):
    model = sharded_module(zch_collection(tiny.tables(rows=1024), "mpzch", 10**9))
    known, fresh = (vbkjt_batch(model, 16, id_range=10**9, variable=False, seed=n) for n in (0, 1))
    fill_zch(model, [known])
    assert model.training
    assert record_zch_rates(recbench, model, [known], "known_")["hit_rate"] == 1
    assert record_zch_rates(recbench, model, [fresh], "fresh_")["insert_rate"] == 1
    recbench(lambda batch: model(batch)[0].values().sum().backward(), fresh)
