"""Seeded checkpoints in OpenPCDet's format, and boxes in a form that can be compared."""

import zlib

import numpy as np
import torch


def seeded(key, shape):
    uniform = np.random.default_rng(zlib.crc32(key.encode())).random(shape, np.float32) * 2 - 1
    if len(shape) > 1:
        gain = 0.5 if shape[0] <= 42 and key.startswith("dense_head") else 1.7
        return torch.tensor(uniform * gain * float(np.prod(shape[1:])) ** -0.5)
    return torch.tensor(uniform * 0.3 + key.endswith("weight"))


def their_state(shapes, statistics):
    """Seeded weights, with the norms' `statistics` in the order of their keys."""
    state, statistics = {}, torch.tensor(statistics).float()
    for key, shape in shapes.items():
        if "running_" in key:
            state[key], statistics = statistics[: shape[0]], statistics[shape[0] :]
        elif key.endswith(("global_step", "num_batches_tracked")):
            state[key] = torch.zeros(shape, dtype=torch.int64)
        else:
            state[key] = seeded(key, shape)
    return state


def saved(state, path):
    """As their training writes it: the optimizer's rates are NumPy scalars."""
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(0.1), "betas": (np.cos(1), 0.9)}]}
    contents = {"epoch": 80, "it": 9, "model_state": state, "optimizer_state": optimizer}
    torch.save(contents | {"version": "pcdet+0.6.0"}, path)
    return path


def comparable(boxes, scores, labels, velocities):
    """A row for each box, whose z is its bottom."""
    return np.c_[boxes[:, :6], np.sin(boxes[:, 6]), np.cos(boxes[:, 6]), scores, labels, velocities]
