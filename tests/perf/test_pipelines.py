import pytest
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM, DLRMTrain

from pytest_recbench.torchrec import pipeline_step

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]


@pytest.mark.parametrize("pipeline", ["base", "sparse_dist", "sparse_dist_lite", "semi_sync"])
def test_pipeline(recbench, sharded_module, vbkjt_batch, pipeline):
    dlrm = DLRM(EmbeddingBagCollection(TABLES, device="meta"), 13, [128, 64], [128, 1])
    model = sharded_module(DLRMTrain(dlrm), "table_wise")
    sparse = [vbkjt_batch(TABLES, variable=False, seed=seed) for seed in range(2)]
    recbench(pipeline_step(pipeline, model, [vbkjt_batch.with_dense(each) for each in sparse]))
