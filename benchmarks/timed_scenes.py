"""Training on turned copies of one scan, for models whose data set is not at hand."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mmsparse.datasets.base import LidarDataset
from mmsparse.engine import Trainer, load_config
from mmsparse.registry import DATASETS

from .jobs import step_ms
from .openpcdet_models import Scene

WARM_UP_STEPS = 15
_scenes: list[Scene] = []


@DATASETS.register_module()
class TimedScenes(LidarDataset):
    """The scenes of the case that is being timed, in which every box is a car."""

    def __init__(self, classes: Sequence[str], width: int, pipeline: Any = ()) -> None:
        super().__init__([str(index) for index in range(len(_scenes))], classes, pipeline)
        self.width, self.names = width, [name.casefold() for name in classes]

    def load(self, index: int) -> dict[str, Any]:
        points, cars = _scenes[index]
        boxes = cars.astype(np.float32)
        boxes[:, 2] -= boxes[:, 5] / 2
        return {
            "points": np.pad(points, ((0, 0), (0, self.width - 4))),
            "boxes": boxes,
            "labels": np.full(len(boxes), self.names.index("car")),
            "velocities": np.zeros((len(boxes), 2), np.float32),
        }


@DATASETS.register_module()
class TimedPoints(TimedScenes):
    """The same for a segmentor, with a class for each band of intensity."""

    def load(self, index: int) -> dict[str, Any]:
        points = _scenes[index][0]
        labels = (points[:, 3] * (len(self.names) - 1)).astype(np.int64)
        return {"points": np.pad(points, ((0, 0), (0, self.width - 4))), "point_labels": labels}


def on_scenes(config: str, scenes: Sequence[Scene]) -> dict[str, Any]:
    """The overrides with which `config` trains on `scenes`. They are only cropped."""
    _scenes[:] = scenes
    run = load_config(config).resolved()
    crops = ("FilterRange", "RandomBlock")
    dataset = {
        "type": "TimedScenes" if "bbox_head" in run["model"] else "TimedPoints",
        "classes": "${classes}",
        "width": run["model"].get("in_channels", 4),
        "pipeline": [step for step in run["train_dataset"]["pipeline"] if step["type"] in crops],
    }
    return {"train_dataset": dataset}


def steady_ms(trainer: Trainer, steps: int) -> float:
    """The median of three runs of `steps`, so that one new capture of the graph does not count."""
    return statistics.median(step_ms(trainer, steps) for _ in range(3))


def timed_training(
    config: str, overrides: Mapping[str, Any], steps: int
) -> tuple[float, float | None, Any]:
    """A step's ms, the peak of what the run adds to a GPU's memory in MiB, and the model."""
    on_gpu, held = torch.cuda.is_available(), 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    run = load_config(config, {"val_dataset": None, "epochs": 1000, **overrides})
    with contextlib.closing(Trainer(run)) as trainer:
        step_ms(trainer, min(steps, WARM_UP_STEPS))
        ms = steady_ms(trainer, steps)
    return ms, (torch.cuda.max_memory_allocated() - held) / 2**20 if on_gpu else None, trainer.model
