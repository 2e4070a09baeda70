"""Pointcept's models, from its own configs, predict, and train on scenes that it has mixed."""

import runpy
from pathlib import Path

import pointcept
import torch
from common import main, predict, scan, seed_weights, train
from pointcept.models import build_model
from pointcept.utils.config import Config

ROOT = Path(pointcept.__file__).parents[1]
# By its path, since the package of datasets imports open3d.
point_collate_fn = runpy.run_path(str(ROOT / "pointcept/datasets/utils.py"))["point_collate_fn"]
CONFIGS = {
    "spunet": "scannet/semseg-spunet-v1m1-0-base",
    "minkunet": "scannet/semseg-minkunet34c-0-base",
    "spvcnn": "semantic_kitti/semseg-spvcnn-v1m1-0-base",
    "ptv1": "scannet/semseg-pt-v1-0-base",
    "ptv2": "scannet/semseg-pt-v2m2-0-base",
    "ptv3": "scannet/semseg-pt-v3m1-0-base",
}


def sample(points, width, size):
    cells = (points[:, :3] / size).floor().long()
    cells -= cells.amin(0)
    cells, inverse = cells.unique(dim=0, return_inverse=True)
    points = points[torch.empty(len(cells)).long().scatter_(0, inverse, torch.arange(len(points)))]
    return {
        "coord": points[:, :3].contiguous(),
        "grid_coord": cells,
        "feat": points.repeat(1, 3)[:, :width].contiguous(),
        "segment": (points[:, 3] * 5).long(),
        "offset": torch.tensor([len(points)]),
    }


def build(name):
    config = Config.fromfile(str(ROOT / f"configs/{CONFIGS[name]}.py"))
    model = build_model(config.model)
    seed_weights(model)
    return model, config.model.backbone.in_channels


def run(name, device, trains):
    model, width = build(name)

    def batch(count, mix):
        clouds = (scan(seed, 2400)[0] * torch.tensor([0.2, 0.2, 0.2, 1]) for seed in range(count))
        found = point_collate_fn([sample(points, width, 0.02) for points in clouds], mix_prob=mix)
        assert (
            not mix
            or len(found["grid_coord"][: found["offset"][0]].unique(dim=0)) < found["offset"][0]
        )
        return {key: value.to(device) for key, value in found.items()}

    def loss():
        with torch.autocast("cuda", enabled=device == "cuda"):
            return model(batch(4, 1))["loss"]

    torch.manual_seed(0)  # V3 shuffles its curves in evaluation too
    logits = predict(model.to(device), lambda: model(batch(2, 0))["seg_logits"])
    if trains:
        train(model.train(), loss, steps=1 if device == "cpu" else 2)
    return logits


if __name__ == "__main__":
    main(run, CONFIGS)
