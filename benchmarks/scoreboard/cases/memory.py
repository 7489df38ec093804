"""Leaks, garbage and higher peaks."""

import collections
import itertools

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from models import dense, mlp, update
from pytest_recbench import perf_benchmark

pytestmark = perf_benchmark(world_size=1)


class SquaredError:
    def __init__(self):
        self.total = 0

    def update(self, predicted, target):
        predicted = predicted.detach()  # before
        self.total = self.total + (predicted - target).square().sum()  # guilty


def test_metric_keeps_the_graph(recbench, multi_gpu):
    """A metric's running sum is not detached, so autograd keeps every step's difference.

    Source: https://github.com/Lightning-AI/torchmetrics/issues/2597
    Trace: memory_growth_kb
    """
    model, optimizer, batch = dense(multi_gpu.device)
    metric = SquaredError()

    def step(x):
        output = model(x)
        metric.update(output, x)  # site
        output.square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_view_keeps_its_storage(recbench, multi_gpu):
    """A short history of first rows holds the whole outputs that they are views of.

    Source: https://github.com/ViCCo-Group/thingsvision/pull/150
    Trace: memory_peak_mb
    """
    model, _, batch = dense(multi_gpu.device, rows=256)
    recent = collections.deque(maxlen=32)

    @torch.no_grad()
    def step(x):
        hidden = model(x)  # site
        recent.append(hidden[0].clone())  # before
        recent.append(hidden[0])  # after, guilty

    recbench(step, batch)


def test_cache_that_never_hits(recbench, multi_gpu):
    """A cache of Python objects gets a key that differs on every step.

    Source: https://github.com/pytorch/pytorch/issues/178276
    Trace: host_growth_kb
    """
    model, optimizer, batch = dense(multi_gpu.device)
    steps, layouts = itertools.count(), {}

    def step(x):
        number = next(steps)
        for name, weight in model.named_parameters():
            key = (name, weight.shape, number > 0)  # before
            key = (name, weight.shape, number)  # after, guilty
            if key not in layouts:
                layouts[key] = [(row, row + 4) for row in range(0, len(weight), 4)]  # site
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_one_small_tensor_kept(recbench, multi_gpu):
    """Every loss is kept until the epoch ends. That is far less than 16 KB a step.

    Source: https://github.com/Lightning-AI/pytorch-lightning/issues/1510
    Trace: none
    """
    model, optimizer, batch = dense(multi_gpu.device)
    losses = collections.deque(maxlen=20)  # before
    losses = []  # after, guilty

    def step(x):
        loss = model(x).square().mean()  # site
        loss.backward()
        update(optimizer)
        losses.append(loss.detach())  # site

    recbench(step, batch)


def tensors_in(output):  # before
    if isinstance(output, torch.Tensor):
        return [output]
    return [tensor for each in output for tensor in tensors_in(each)]


def tensors_in(output):  # after
    found = []  # guilty

    def visit(value):  # guilty
        if isinstance(value, torch.Tensor):
            found.append(value)  # guilty
        else:
            for each in value:
                visit(each)

    visit(output)
    return found


def test_recursive_closure(recbench, multi_gpu):
    """An inner function that calls itself is a cycle, and this one holds a stage's outputs.

    Source: https://github.com/pytorch/pytorch/pull/136507
    Trace: garbage_mb
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        hidden = model(x)
        output = (hidden, [hidden.repeat(1, 12)])  # site
        sum(each.mean() for each in tensors_in(output)).backward()  # site
        update(optimizer)

    recbench(step, batch)


def test_logits_upcast(recbench, multi_gpu):
    """All logits are converted to float32, where only the last position's were.

    Source: https://github.com/huggingface/transformers/pull/33902
    Trace: memory_peak_mb
    """
    bigrams = torch.rand(256, 2048, device=multi_gpu.device).bfloat16()

    def step(tokens):
        logits = functional.embedding(tokens, bigrams)
        logits = logits.float()  # after, guilty
        return logits[:, -1].float().softmax(-1).topk(8)

    recbench(step, torch.randint(256, (128, 8), device=multi_gpu.device))


def test_logits_alive_in_backward(recbench, multi_gpu):
    """The change only deletes a line: the one that freed the logits before the backward.

    Source: https://github.com/meta-pytorch/torchtune/pull/1235
    Trace: memory_peak_mb
    """
    head = torch.nn.Linear(16, 4096, device=multi_gpu.device)
    labels = torch.randint(4096, (128,), device=multi_gpu.device)

    def step(x):
        logits = head(x)  # guilty
        loss = functional.cross_entropy(logits, labels)
        del logits  # before
        loss.backward()
        head.zero_grad()

    recbench(step, torch.rand(128, 16, device=multi_gpu.device))


def test_validation_with_gradients(recbench, multi_gpu):
    """The validation on every 40th step loses its no_grad, and keeps all activations.

    Source: https://github.com/gentaiscool/end2end-asr-pytorch/pull/41
    Trace: memory_peak_mb
    """
    model, optimizer, batch = dense(multi_gpu.device, width=64, depth=12)
    held_out = torch.rand(4096, 64, device=multi_gpu.device)
    steps = itertools.count()

    def validate():
        with torch.no_grad():  # before
            return model(held_out).mean()
        return model(held_out).mean()  # after, guilty

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        if next(steps) % 40 == 39:
            validate()

    recbench(step, batch)


def test_checkpointing_off_in_eval_mode(recbench, multi_gpu):
    """A frozen part is put in eval mode, which turns off its activation checkpointing.

    Source: https://github.com/victorchall/EveryDream2trainer/pull/246
    Trace: memory_peak_mb
    """
    adapter, optimizer, batch = dense(multi_gpu.device, width=32, depth=1, rows=2048)
    frozen = torch.nn.ModuleList(mlp(multi_gpu.device, 32, 4) for _ in range(4))
    frozen.requires_grad_(False)
    frozen.eval()  # after, guilty

    def run(block, x):
        if block.training:
            return checkpoint(block, x, use_reentrant=False)
        return block(x)  # site

    def step(x):
        x = adapter(x)
        for block in frozen:
            x = run(block, x)
        x.square().mean().backward()
        update(optimizer)

    recbench(step, batch)
