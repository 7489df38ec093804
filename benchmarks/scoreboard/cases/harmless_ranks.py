"""Changes that cost a GPU job nothing, on two ranks."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from models import TABLES, bags, dense, sgd, update


def lookup(model, features):  # after
    return model(features).values()


def test_sharded_step_split(recbench, sharded_module, vbkjt_batch):
    """The lookup of a variable batch moves into a function."""
    model = sharded_module(bags(), "table_wise", optimizer="sgd")

    def step(batch):
        model(batch).values().sum().backward()  # before
        loss = lookup(model, batch).sum()  # after
        loss.backward()  # after

    recbench(step, vbkjt_batch(TABLES, 128))


def test_cached_lengths_read(recbench, sharded_module, vbkjt_batch):
    """The batch has its lengths on the host already, since the lookup needs them."""
    model = sharded_module(bags(), "row_wise")
    shown = {}  # after

    def step(batch):
        model(batch).values().sum().backward()
        shown.update(zip(batch.keys(), batch.length_per_key(), strict=True))  # after

    recbench(step, vbkjt_batch(TABLES, 128, variable=False))


def test_same_plan_respelled(recbench, sharded_module, vbkjt_batch):
    """The sharding is named for each table, and the kernel that was the default is named too."""
    model = sharded_module(bags(), "table_wise")  # before
    sharding = {table.name: "table_wise" for table in TABLES}  # after
    model = sharded_module(bags(), sharding, "fused")  # after
    batch = vbkjt_batch(TABLES, 128, variable=False)
    recbench(lambda features: model(features).values().sum().backward(), batch)


def test_periodic_work_shifted(recbench, multi_gpu):
    """The loss is still reduced and read once in 30 steps, at another point of the period."""
    module, optimizer, batch = dense(multi_gpu.device)
    model = DistributedDataParallel(module)
    steps = itertools.count(0)  # before
    steps = itertools.count(13)  # after
    shown = {}

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        update(optimizer)
        if next(steps) % 30 == 0:
            total = loss.detach()
            dist.all_reduce(total)
            shown["loss"] = total.item()

    recbench(step, batch)


def test_first_step_agrees_on_a_seed(recbench, multi_gpu):
    """One broadcast moves from the set-up into the first step."""
    module, optimizer, batch = dense(multi_gpu.device)
    model = DistributedDataParallel(module)
    seed = [None]

    def agree():
        seed[0] = 1234 + multi_gpu.rank
        dist.broadcast_object_list(seed, src=0)

    agree()  # before

    def step(x):
        if seed[0] is None:  # after
            agree()
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_two_reductions_fused(recbench, multi_gpu):
    """An improvement: the same numbers travel in one collective."""
    model, optimizer, batch = dense(multi_gpu.device)
    totals = torch.zeros(2, device=multi_gpu.device)

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        dist.all_reduce(totals[:1])  # before
        dist.all_reduce(totals[1:])  # before
        dist.all_reduce(totals)  # after

    recbench(step, batch)


def shard_by_layer(model, mesh):  # after
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)


def test_sharding_moved_to_a_helper(recbench, multi_gpu):
    """FSDP gets the same units from a loop."""
    model, _, batch = dense(multi_gpu.device, width=128, depth=2, rows=32)
    mesh = init_device_mesh(multi_gpu.device.type, (multi_gpu.world_size,))
    fully_shard(model[0], mesh=mesh)  # before
    fully_shard(model[1], mesh=mesh)  # before
    fully_shard(model, mesh=mesh)  # before
    shard_by_layer(model, mesh)  # after
    optimizer = sgd(model)

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)
