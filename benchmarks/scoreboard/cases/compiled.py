"""torch.compile. The backend fuses nothing, so these changes cost less time than with Inductor."""

import itertools
import logging

import torch
import torch._dynamo

from models import dense, update
from pytest_recbench import perf_benchmark

pytestmark = perf_benchmark(world_size=1)
log = logging.getLogger(__name__)


def test_logger_breaks_the_graph(recbench, multi_gpu):
    """Dynamo cannot trace a logger's methods, even where they print nothing.

    Source: https://github.com/deepspeedai/DeepSpeed/pull/6999
    Trace: graph_breaks
    """
    model, optimizer, batch = dense(multi_gpu.device)

    @torch.compile(backend="aot_eager")
    def forward(x):
        hidden = model[1](model[0](x))
        log.debug("entering the head")  # after, guilty
        return model[2](hidden).square().mean()

    def step(x):
        forward(x).backward()
        update(optimizer)

    recbench(step, batch)


def test_learning_rate_as_a_float(recbench, multi_gpu):
    """The compiled update is guarded on the rate, which the warm-up keeps changing.

    Source: https://github.com/pytorch/FBGEMM/pull/3287
    Trace: recompiles
    """
    model, _, batch = dense(multi_gpu.device)
    steps, weights = itertools.count(1), list(model.parameters())
    rate = torch.zeros((), device=multi_gpu.device)  # before

    @torch.no_grad()
    @torch.compile(backend="aot_eager")
    def descend(gradients, rate):  # site
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.sub_(gradient * rate)  # before
            weight.sub_(gradient, alpha=rate)  # after, guilty

    def step(x):
        gradients = torch.autograd.grad(model(x).square().mean(), weights)
        descend(gradients, rate.fill_(1e-10 * next(steps)))  # before
        descend(gradients, 1e-10 * next(steps))  # after, guilty

    recbench(step, batch)


def test_static_shapes_reach_the_limit(recbench, multi_gpu):
    """Each of ten batch sizes is compiled apart, until Dynamo gives up and runs eagerly.

    Source: https://github.com/NVIDIA/TensorRT-LLM/issues/6142
    Trace: recompiles
    """
    model, _, batch = dense(multi_gpu.device, rows=512)

    def score(x):  # site
        return model[0](x).sigmoid()  # site

    compiled = torch.compile(score, backend="aot_eager", dynamic=True)  # before
    compiled = torch.compile(score, backend="aot_eager", dynamic=False)  # after, guilty

    @torch.no_grad()
    def step(x):
        return compiled(x)  # site

    recbench(step, inputs=[batch[:rows].clone() for rows in range(412, 512, 10)])
