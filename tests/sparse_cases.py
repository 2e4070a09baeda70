"""Random sparse inputs."""

import math

import torch

from mmsparse.sparse import CoordSet, SparseTensor


def random_coords(shape, batch_size, rows, device="cpu"):
    bounds = (batch_size, *shape)
    cells = torch.randperm(math.prod(bounds))[:rows]
    return torch.stack(torch.unravel_index(cells, bounds), 1).int().to(device)


def random_sites(shape, batch_size, rows, device="cpu"):
    return CoordSet(random_coords(shape, batch_size, rows, device), shape, batch_size)


def random_tensor(channels, device, shape=(9, 10, 11), rows=300, dtype=torch.float32):
    sites = random_sites(shape, 2, rows, device)
    features = torch.randn(len(sites), channels).to(device, dtype)
    return SparseTensor(features.requires_grad_(), sites)
