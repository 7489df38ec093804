from functools import partial

from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

TABLES = [EmbeddingBagConfig(50_000, 64, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]


def test_against_expansion(recbench, sharded_module, vbkjt_batch):
    variable = vbkjt_batch(TABLES, unique=0.1, pooling=40, distribution="power_law")
    batches = {"expanded": vbkjt_batch.expand(variable), "variable": variable}
    tables = EmbeddingBagCollection(TABLES, device="meta")
    # A sharded module keeps to the kind of its first batch, so each kind gets its own.
    recbench.compare(
        {kind: partial(sharded_module(tables, "table_wise"), b) for kind, b in batches.items()},
        max_ratio=4,
    )


def test_changing_batch_sizes(recbench, sharded_module, vbkjt_batch, multi_gpu):
    model = sharded_module(EmbeddingBagCollection(TABLES, device="meta"), "table_wise")
    sizes = [size + 64 * multi_gpu.rank for size in (128, 512, 1024)]
    recbench(model, inputs=[vbkjt_batch(TABLES, size, variable=False) for size in sizes])
