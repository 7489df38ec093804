"""Zero-collision hashing: lookups, rates and refusals."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingConfig, KeyedJaggedTensor
from torchrec.modules.hash_mc_evictions import HashZchEvictionConfig, HashZchEvictionPolicyName

import tiny
from pytest_recbench import UnsupportedError
from pytest_recbench.torchrec import fill_zch, record_zch_rates, sharding_plan, zch_collection

IDS = 10**9
KINDS = pytest.mark.parametrize("kind", ["mch", "mpzch"])


@pytest.fixture(autouse=True)
def other_rows_on_each_rank(multi_gpu):
    torch.manual_seed(multi_gpu.rank)  # MCH draws a new row for each id that it admits


def rates(model, batch):
    def record(name, value, better, weight):
        totals = torch.tensor([value * weight, weight])
        dist.all_reduce(totals)
        return (totals[0] / totals[1]).item()

    return list(record_zch_rates(mock.Mock(record=record), model, [batch]).values())


def output(model, batch):
    return tiny.flat(model(batch)[0])


@KINDS
@pytest.mark.parametrize("variable", [True, False])
def test_filled_ids_hit_and_others_do_not(sharded_module, vbkjt_batch, kind, variable):
    model = sharded_module(zch_collection(tiny.tables(rows=256), kind, IDS))
    assert {each["sharding"] for each in sharding_plan(model).values()} == {"row_wise"}
    known, unknown = (
        vbkjt_batch(model, 16, pooling=3, id_range=IDS, variable=variable, seed=n) for n in (0, 1)
    )
    fill_zch(model, [known])
    assert rates(model, known) == [1, 0, 0]
    # MCH remembers no more ids in a step than it got in its first.
    expected = pytest.approx([0, 1, 0], abs=0.1) if kind == "mch" else [0, 0, 1]
    assert rates(model, unknown) == expected


@KINDS
def test_an_overfull_table_has_as_many_hits_as_rows(sharded_module, vbkjt_batch, kind):
    model = sharded_module(zch_collection(tiny.tables(rows=64), kind, IDS))
    batch = vbkjt_batch(model, 64, pooling=2, id_range=IDS, variable=False)
    fill_zch(model, [batch])
    rows = 62 if kind == "mch" else 64  # MCH keeps a row on each rank for the misses
    assert rates(model.eval(), batch) == pytest.approx([rows / 256, 0, 1 - rows / 256])


@KINDS
@pytest.mark.parametrize("variable", [True, False])
def test_each_id_has_a_row_of_its_own_and_bags_are_sums_of_rows(
    sharded_module, vbkjt_batch, kind, variable
):
    collection = zch_collection(tiny.tables(rows=256), kind, IDS)
    model = sharded_module(collection)
    batch = vbkjt_batch(model, 8, pooling=2, id_range=IDS, variable=variable)
    fill_zch(model, [batch])
    model.eval()
    plain = vbkjt_batch.expand(batch)
    ones = torch.ones(len(plain.values()), dtype=torch.int32)
    singles = KeyedJaggedTensor(plain.keys(), plain.values(), lengths=ones)
    if variable:
        singles = KeyedJaggedTensor(
            plain.keys(),
            plain.values(),
            lengths=ones,
            stride_per_key_per_rank=[[16]] * 3,
            inverse_indices=(plain.keys(), torch.arange(16).repeat(3, 1)),
        )
    rows = output(model, singles).view(-1, tiny.WIDTH)
    assert len(rows.unique(dim=0)) == len(plain.values().unique())
    tiny.assert_close(output(model, batch), rows.view(-1, 2, tiny.WIDTH).sum(1))


def test_sequences_behind_mch(sharded_module, vbkjt_batch):
    model = sharded_module(zch_collection(tiny.tables(EmbeddingConfig, rows=256), "mch", IDS))
    batch = vbkjt_batch(model, 8, pooling=2, id_range=IDS, variable=False)
    fill_zch(model, [batch])
    assert len(output(model, batch).view(-1, tiny.WIDTH).unique(dim=0)) == 48


def test_ids_that_would_all_go_to_rank_0_are_refused(sharded_module, vbkjt_batch):
    model = sharded_module(zch_collection(tiny.tables(), "mch", 2**63 - 1))
    with pytest.raises(UnsupportedError, match="input_hash_size"):
        model(vbkjt_batch(model, 8, id_range=IDS))


def test_what_mpzch_cannot_do_on_cpu_is_refused(sharded_module, vbkjt_batch):
    model = sharded_module(zch_collection(tiny.tables(), "mpzch", IDS))
    with pytest.raises(UnsupportedError, match="fill_zch"):
        model(vbkjt_batch(model, 8, id_range=IDS))
    with pytest.raises(UnsupportedError, match="need row_wise"):
        sharded_module(zch_collection(tiny.tables(), "mpzch", IDS), "table_wise")
    eviction = {
        "eviction_policy_name": HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
        "eviction_config": HashZchEvictionConfig(features=[], single_ttl=1),
    }
    with pytest.raises(UnsupportedError, match="eviction policy"):
        sharded_module(zch_collection(tiny.tables(), "mpzch", IDS, **eviction))
