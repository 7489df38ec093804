"""Work that only takes time: in Python, in the collector, in other processes or in operators."""

import gc
import inspect
import itertools
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader

from models import dense, update
from pytest_recbench import perf_benchmark

pytestmark = perf_benchmark(world_size=1)


def test_full_collections(recbench, multi_gpu):
    """The loop calls gc.collect. The report does so on every step, which is too slow to run here.

    Source: https://github.com/huggingface/peft/pull/2894
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device)
    steps = itertools.count(1)  # after

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        if next(steps) % 50 == 0:  # after
            gc.collect()  # guilty

    recbench(step, batch)


def caller_name():
    return sys._getframe(1).f_code.co_name  # before
    return inspect.stack()[1].function  # after, guilty


def test_whole_stack_inspected(recbench, multi_gpu):
    """A log entry on every tenth step looks up the source of every frame, to name one caller.

    Source: https://github.com/pytorch/pytorch/pull/105940
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device)
    steps, seen = itertools.count(), set()

    def step(x):
        if next(steps) % 10 == 0:
            seen.add(caller_name())
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def collate(rows):
    return torch.from_numpy(np.stack(rows))  # before
    return torch.tensor(rows)  # after, guilty


def test_tensor_from_a_list_of_arrays(recbench, multi_gpu):
    """torch.tensor converts a list of arrays number by number.

    Source: https://github.com/huggingface/transformers/issues/19822
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device)
    rows = list(batch.cpu().numpy())

    def step():
        x = collate(rows).to(multi_gpu.device)
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, samples=len(rows))


def test_loader_restarts_its_worker(recbench, multi_gpu):
    """The loader starts a new process for each epoch of 25 steps.

    Source: https://github.com/huggingface/transformers/pull/27189
    Trace: none
    """
    model, optimizer, _ = dense(multi_gpu.device)
    rows = np.ones((25, 128, 256), dtype=np.float32)
    loader = DataLoader(rows, None, num_workers=1, persistent_workers=True)  # before
    loader = DataLoader(rows, None, num_workers=1)  # after, guilty

    def epochs():
        while True:
            yield from loader  # site

    batches = epochs()

    def step():
        x = next(batches).to(multi_gpu.device)  # site
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, samples=128)
    batches.close()


def test_average_updated_by_parameter(recbench, multi_gpu):
    """One fused operator becomes 48. On a GPU each is a launch, and on a CPU it was a loop anyway.

    Source: https://github.com/HyperGAN/HyperGAN/pull/355
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device, width=32, depth=24, rows=32)
    weights = [each.detach() for each in model.parameters()]
    averages = [each.clone() for each in weights]

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        torch._foreach_lerp_(averages, weights, 0.01)  # before
        for average, weight in zip(averages, weights, strict=True):  # after, guilty
            average.lerp_(weight, 0.01)  # guilty

    recbench(step, batch)


def test_constant_computed_on_every_step(recbench, multi_gpu):
    """The response of a frozen filter is computed in each forward.

    Source: https://github.com/gdalsanto/flamo/issues/36
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device)
    phases = torch.rand(128, 256, device=multi_gpu.device)
    response = torch.exp(-1j * phases).real  # before

    def step(x):
        response = torch.exp(-1j * phases).real  # after, guilty
        model(x * response).square().mean().backward()
        update(optimizer)

    recbench(step, batch)
