"""Small models that the cases share. This file is the same before and after every change."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig


def tables(rows):
    return [EmbeddingBagConfig(rows, 32, f"t{i}", feature_names=[f"f{i}"]) for i in range(4)]


TABLES = tables(4_000)


def mlp(device, width=256, depth=3):
    layers = [nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*layers).to(device)


def dense(device, width=256, depth=3, rows=128):
    """A model, its optimizer and a batch."""
    model = mlp(device, width, depth)
    return model, sgd(model), torch.rand(rows, width, device=device)


def sgd(model):
    # The weights hardly move, so that a step costs the same however many came before it.
    return torch.optim.SGD(model.parameters(), lr=1e-7)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def bags(rows=4_000):
    return EmbeddingBagCollection(tables(rows), device=torch.device("meta"))
