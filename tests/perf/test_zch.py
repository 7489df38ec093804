import pytest
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from pytest_recbench.torchrec import fill_zch, record_zch_rates, zch_collection

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]
IDS = 10**9


@pytest.mark.parametrize("kind", ["mch", "mpzch"])
def test_hashing(recbench, sharded_module, vbkjt_batch, kind):
    plain = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "row_wise")
    hashed = sharded_module(zch_collection(TABLES, kind, id_range=IDS))
    *seen, fresh = (
        vbkjt_batch(TABLES, distribution="power_law", variable=False, id_range=IDS, seed=seed)
        for seed in range(4)
    )
    fill_zch(hashed, seen)  # on CPU this leaves MPZCH in eval mode, where it only looks up
    record_zch_rates(recbench, hashed, [fresh])
    rows = vbkjt_batch(TABLES, distribution="power_law", variable=False)
    inputs = {"plain": [rows], kind: seen}
    recbench.compare({"plain": plain, kind: hashed}, inputs=inputs, min_qps_ratio=0.15)
