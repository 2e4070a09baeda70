"""Checkpoints to test with, and the comparison of two runs' checkpoints."""

import numpy as np
import torch

from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.schema import build_section
from mmsparse.engine import load_checkpoint
from mmsparse.models import Batch

POINT_BRANCH = {"model.point_branch": dict(type="PointBranch"), "model.aligned": True}
WITH_SHAPES = POINT_BRANCH | {"model.point_branch": dict(type="PointBranch", neighbours=8)}


def cloud(count, width=4):
    """Crowded about the origin, with some points outside the toy detectors' range."""
    rng = np.random.default_rng(count)
    xyz = rng.normal([0, 0, -1], [6, 4, 0.6], (count, 3))
    return np.c_[xyz, rng.random((count, width - 3))].astype(np.float32)


def odd_clouds():
    damaged = cloud(900)
    damaged[[0, 5, 9, 20], [0, 2, 3, 3]] = np.nan, np.inf, np.nan, -np.inf
    return [cloud(4001), damaged, cloud(0), np.full((3, 4), np.nan, np.float32)]


def save_lively(config, path, points=None):
    """An untrained model whose outputs vary enough to give boxes and several labels."""
    torch.manual_seed(0)
    model = build_section("model", config.model).eval()
    batch = Batch.pack([{"points": cloud(3000, model.in_channels) if points is None else points}])
    inputs = model.prepare(batch)
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
        if isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            torch.nn.init.normal_(module.weight, std=0.7 / module.weight[0].numel() ** 0.5)
            torch.nn.init.constant_(module.bias, -0.5)
    with torch.no_grad():
        model.train()  # a pass gives the norms their statistics
        model.logits(inputs) if hasattr(model, "logits") else model(inputs.voxels)
    save_checkpoint(path, {"config": config.source, "state_dict": model.state_dict()})
    return path


class Calls:
    """Unpickling it calls a function with a tuple of arguments."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def assert_same_state(one, other):
    one, other = (load_checkpoint(f"{folder}/latest.pth") for folder in (one, other))
    assert one["optimizer"].pop("param_groups") == other["optimizer"].pop("param_groups")
    for key in ("state_dict", "optimizer", "step", "sampler", "random_state"):
        torch.testing.assert_close(one[key], other[key], rtol=0, atol=0)
