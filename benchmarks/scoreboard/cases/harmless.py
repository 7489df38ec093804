"""Changes that cost a GPU job nothing, on one rank. Most resemble one of the regressions."""

import collections
import functools
import itertools
import logging

import numpy as np
import torch
import torch._dynamo

from models import dense, update
from pytest_recbench import perf_benchmark

pytestmark = perf_benchmark(world_size=1)
log = logging.getLogger(__name__)


def report(shown, loss):  # before
    shown["loss"] = loss.item()


def publish_progress(progress, value):  # after
    progress["loss"] = float(value.detach())


def test_read_renamed_and_respelled(recbench, multi_gpu):
    """The step's one read of the loss moves to another function, and uses float for item."""
    model, optimizer, batch = dense(multi_gpu.device)
    shown = {}

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        update(optimizer)
        report(shown, loss)  # before
        publish_progress(shown, loss)  # after

    recbench(step, batch)


class Trainer:  # after
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def loss(self, x):
        return self.model(x).square().mean()

    def __call__(self, x):
        self.loss(x).backward()
        update(self.optimizer)


def test_function_split_into_a_class(recbench, multi_gpu):
    """The step becomes an object with two methods."""
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):  # before
        model(x).square().mean().backward()
        update(optimizer)

    step = Trainer(model, optimizer)  # after
    recbench(step, batch)


def test_shapes_read(recbench, multi_gpu):
    """Shapes, strides and types are known on the host."""
    model, optimizer, batch = dense(multi_gpu.device)
    seen = collections.Counter()  # after

    def step(x):
        output = model(x)
        if output.shape[0] != len(x) or not output.is_floating_point():  # after
            raise ValueError(output.dtype)
        seen.update(rows=int(x.size(0)), numbers=output.numel(), stride=x.stride(0))  # after
        output.square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_small_tensor_cache(recbench, multi_gpu):
    """It grows by 32 KB a step, and is full after 20 steps."""
    model, optimizer, batch = dense(multi_gpu.device)
    recent = collections.deque(maxlen=20)  # after

    def step(x):
        output = model(x)
        recent.append(output.detach()[:32].clone())  # after
        output.square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_host_cache_that_fills_slowly(recbench, multi_gpu):
    """It grows by 24 KB of NumPy a step, and is full after 128 steps."""
    model, optimizer, batch = dense(multi_gpu.device)
    steps = itertools.count()  # after

    @functools.lru_cache(maxsize=128)
    def block_of_ids(number):  # after
        return np.full(3072, number)

    def step(x):
        block_of_ids(next(steps))  # after
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_history_flushed(recbench, multi_gpu):
    """A list grows by 20 KB a step, and is emptied on every 30th."""
    model, optimizer, batch = dense(multi_gpu.device)
    pending = []  # after

    def step(x):
        output = model(x)
        pending.append(output.detach()[:20].clone())  # after
        if len(pending) == 30:  # after
            pending.clear()
        output.square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_lazy_set_up(recbench, multi_gpu):
    """The first step reads the data once, to choose a scale."""
    model, optimizer, batch = dense(multi_gpu.device)
    state = {"scale": 1.0}  # before
    state = {}  # after

    def step(x):
        if not state:
            state["scale"] = 1 / x.abs().max().item()
        (model(x).square().mean() * state["scale"]).backward()
        update(optimizer)

    recbench(step, batch)


def test_one_check_after_the_warm_up(recbench, multi_gpu):
    """The loss is read on the 30th step, and never again."""
    model, optimizer, batch = dense(multi_gpu.device)
    steps = itertools.count(1)  # after

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        update(optimizer)
        if next(steps) == 30 and loss.isnan():  # after
            raise FloatingPointError("the warm-up diverged")

    recbench(step, batch)


def test_host_counter_read(recbench, multi_gpu):
    """A counter is made on the CPU by name, so a GPU job would read it without a wait."""
    model, optimizer, batch = dense(multi_gpu.device)
    count, shown = torch.zeros((), device="cpu"), {}  # after

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        shown["step"] = count.add_(1).item()  # after

    recbench(step, batch)


def test_adam_step_count_read(recbench, multi_gpu):
    """Adam keeps its step counts on the host, wherever the weights are."""
    model, _, batch = dense(multi_gpu.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-9)
    first, shown = next(model.parameters()), {}  # after

    def step(x):
        model(x).square().mean().backward()
        update(optimizer)
        shown["step"] = int(optimizer.state[first]["step"])  # after

    recbench(step, batch)


def test_more_reads_of_one_copy(recbench, multi_gpu):
    """Statistics reach the host in one copy, as before, and more of them are shown."""
    model, optimizer, batch = dense(multi_gpu.device)
    shown = {}

    def step(x):
        output = model(x)
        output.square().mean().backward()
        update(optimizer)
        means = output.detach()[:, :4].mean(0).cpu()
        shown["first"] = means[0].item()
        shown["largest"], shown["all"] = means.max().item(), means.tolist()  # after

    recbench(step, batch)


def test_numpy_data_read(recbench, multi_gpu):
    """The loader's lengths come from NumPy, and never go to the device."""
    model, optimizer, batch = dense(multi_gpu.device)
    lengths, shown = np.arange(128), {}

    def step(x):
        shown["longest"] = int(lengths.max())  # before
        shown["longest"] = torch.from_numpy(lengths).max().item()  # after
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_lazy_log_line(recbench, multi_gpu):
    """The logger gets a tensor, and drops the message before it prints it."""
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        loss = model(x).square().mean()
        log.debug("loss: %s", loss)  # after
        loss.backward()
        update(optimizer)

    recbench(step, batch)


def test_operators_with_known_shapes(recbench, multi_gpu):
    """An integer index and a whole number of repeats need no look at the data."""
    model, optimizer, batch = dense(multi_gpu.device)
    rows = torch.arange(4, device=multi_gpu.device)

    def step(x):
        output = model(x)
        sample = output.detach().index_select(0, rows).repeat(2, 1)  # before
        sample = output.detach()[rows].repeat_interleave(2, dim=0)  # after
        output.square().mean().backward()
        update(optimizer)
        return sample

    recbench(step, batch)


def test_cycle_without_tensors(recbench, multi_gpu):
    """Each step leaves two small dicts to the collector."""
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        span = {"name": "step"}  # after
        span["child"] = {"name": "forward", "parent": span}  # after
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def mean_square(output):  # after
    return output.square().mean()


def test_compiled_code_moved(recbench, multi_gpu):
    """A compiled function with one graph break gets a helper, and the break moves down."""
    model, optimizer, batch = dense(multi_gpu.device)

    @torch.compile(backend="aot_eager")
    def forward(x):
        hidden = model[1](model[0](x))  # before
        hidden = model[0](x)  # after
        hidden = model[1](hidden)  # after
        log.debug("entering the head")
        return model[2](hidden).square().mean()  # before
        return mean_square(model[2](hidden))  # after

    def step(x):
        forward(x).backward()
        update(optimizer)

    recbench(step, batch)
