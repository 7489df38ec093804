import shutil

import pytest
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.models.dlrm import DLRM, DLRMTrain

from pytest_recbench.torchrec import pipeline_step

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")


@pytest.mark.parametrize(
    "jit", ["script", pytest.param("compile", marks=[needs_compiler, pytest.mark.slow])]
)
def test_jit_in_a_pipeline(recbench, sharded_module, vbkjt_batch, jit):
    batch = vbkjt_batch.with_dense(vbkjt_batch(TABLES, variable=False))

    def step(jit):
        dlrm = DLRM(EmbeddingBagCollection(TABLES, device="meta"), 13, [128, 64], [128, 1])
        model = sharded_module(DLRMTrain(dlrm), "table_wise", jit=jit)
        return pipeline_step("sparse_dist", model, [batch])

    recbench.compare({"eager": step(None), jit: step(jit)}, max_ratio=1.5, window=10)
