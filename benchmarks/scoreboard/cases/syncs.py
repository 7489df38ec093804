"""Changes that make the host wait for the device. On a CPU, most of them cost no time."""

import itertools
import logging

import torch

from models import dense, update
from pytest_recbench import perf_benchmark

pytestmark = perf_benchmark(world_size=1)
log = logging.getLogger(__name__)


def test_loss_read_on_every_step(recbench, multi_gpu):
    """The loss is read for the progress bar, where it was read only for the log.

    Source: https://github.com/meta-pytorch/torchtune/pull/522
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)
    steps, shown = itertools.count(), {}

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        update(optimizer)
        shown["bar"] = loss.item()  # after, guilty
        if next(steps) % 20 == 0:
            shown["log"] = loss.item()

    recbench(step, batch)


def all_finite(gradients):
    return bool(torch.stack([each.isfinite().all() for each in gradients]).all())  # before
    for each in gradients:  # after
        if not each.isfinite().all():  # guilty
            break
    else:
        return True
    return False  # after


def test_finite_check_by_parameter(recbench, multi_gpu):
    """One test of all gradients becomes an `if` on each.

    Source: https://github.com/HyperGAN/HyperGAN/pull/355
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        model(x).square().mean().backward()
        if all_finite([each.grad for each in model.parameters()]):
            update(optimizer)

    recbench(step, batch)


def test_output_size_left_out(recbench, multi_gpu):
    """Without output_size, repeat_interleave reads the sum of its counts.

    Source: https://github.com/pytorch/torchtitan/pull/3274
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)
    biases = torch.rand(4, 256, device=multi_gpu.device)
    counts = torch.tensor([8, 56, 40, 24], device=multi_gpu.device)

    def step(x):
        bias = biases.repeat_interleave(counts, dim=0, output_size=len(x))  # before
        bias = biases.repeat_interleave(counts, dim=0)  # after, guilty
        (model(x) + bias).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_bincount_for_expert_load(recbench, multi_gpu):
    """bincount reads the largest index to size its output, even with minlength.

    Source: https://github.com/mlc-ai/pith-train/pull/44
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        scores = model(x)[:, :8]
        chosen = scores.argmax(1)
        load = chosen.new_zeros(8).scatter_add_(0, chosen, torch.ones_like(chosen))  # before
        load = torch.bincount(chosen, minlength=8)  # after, guilty
        (scores.mean(0) * load).mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_mask_as_index(recbench, multi_gpu):
    """A boolean index calls nonzero inside the operator.

    Source: https://github.com/huggingface/transformers/pull/47703
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        valid = x[:, 0] > 0.2
        losses = model(x).square().mean(1)
        loss = (losses * valid).sum() / valid.sum()  # before
        loss = losses[valid].mean()  # after, guilty
        loss.backward()
        update(optimizer)

    recbench(step, batch)


def test_tensor_in_a_silent_log_line(recbench, multi_gpu):
    """An f-string prints the tensor, though the log level drops the message.

    Source: https://github.com/NVIDIA-NeMo/Emerging-Optimizers/pull/255
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        output = model(x)
        scale = output.detach()[:, :2].mean(0)
        log.debug("scale: %s", scale)  # before
        log.debug(f"scale: {scale}")  # after, guilty
        output.square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_constant_copied_to_the_host(recbench, multi_gpu):
    """The features' widths never change, and are copied to the host in each forward.

    Source: https://github.com/pytorch/FBGEMM/pull/2862
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)
    widths = torch.tensor([64, 64, 128], device=multi_gpu.device)
    on_host = widths.cpu()  # before

    def step(x):
        on_host = widths.cpu()  # after, guilty
        parts = model(x).split(on_host.tolist(), dim=1)
        sum(part.square().mean() for part in parts).backward()
        update(optimizer)

    recbench(step, batch)


def test_scalar_copied_to_the_device(recbench, multi_gpu):
    """torch.tensor copies from pageable memory, which waits for the stream. torch.full does not.

    Source: https://github.com/pytorch/pytorch/issues/190217
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        output = model(x)
        ceiling = torch.full((), 6.0, device=x.device)  # before
        ceiling = torch.tensor(6.0, device=x.device)  # after, guilty
        output.minimum(ceiling).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_synchronize_before_each_step(recbench, multi_gpu):
    """The trainer waits for the device, to make its own step timer exact.

    Source: https://github.com/ByteDance-Seed/VeOmni/pull/938
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)

    def step(x):
        torch.get_device_module(x.device).synchronize()  # after, guilty
        model(x).square().mean().backward()
        update(optimizer)

    recbench(step, batch)


def test_anomaly_detection_left_on(recbench, multi_gpu):
    """Autograd saves a stack for each operator, and tests each gradient for NaN.

    Source: https://github.com/Lightning-AI/pytorch-lightning/issues/12344
    Trace: host_syncs
    """
    model, optimizer, batch = dense(multi_gpu.device)
    torch.autograd.set_detect_anomaly(True)  # after, guilty

    def step(x):
        loss = model(x).square().mean()  # site
        loss.backward()  # site
        update(optimizer)

    recbench(step, batch)
