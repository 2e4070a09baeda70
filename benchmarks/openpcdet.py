"""OpenPCDet's training step on our spconv face and on spconv, with our extensions under both."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mmsparse.datasets import simulate_scene

from .openpcdet_models import Detector, Process, Scene, checkout
from .setting import Setting
from .timing import Row, require_close, wall_ms

_VIEWS = {"SECOND": "front", "VoxelNeXt": "full"}
_BATCH = 4  # as in both configs


def scenes_of(points: np.ndarray, count: int) -> list[Scene]:
    """Turned copies of a scan, with the boxes of simulated streets."""
    scenes = []
    for seed, angle in enumerate(np.linspace(-0.2, 0.2, count)):
        turned, boxes = points.copy(), simulate_scene(seed, 16, 512)["boxes"]
        turned[:, :2] @= np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        boxes[:, 2] += boxes[:, 5] / 2
        scenes.append((turned, boxes))
    return scenes


def _first_results(detector: Detector) -> tuple[int, np.ndarray | None, float]:
    """The voxels, the backbone's features, and the first loss."""
    detector.fit_norms()
    return len(detector.batch["voxels"]), detector.predict()[0], detector.train_step()


def _weights(detector: Detector) -> dict[str, np.ndarray]:
    return {name: value.cpu().numpy() for name, value in detector.model.state_dict().items()}


def _load(detector: Detector, weights: dict[str, np.ndarray]) -> None:
    detector.model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})


def share_weights(processes: dict[str, Process]) -> None:
    weights = processes["mmsparse"].call(_weights).result()
    for process in processes.values():
        process.call(_load, weights).result()


def openpcdet(setting: Setting) -> Iterator[Row]:
    """A whole step of its tools/train.py, in ms. It needs MMSPARSE_OPENPCDET."""
    folder = checkout()
    if folder is None:
        return
    with contextlib.ExitStack() as stack:
        libraries = ["mmsparse"] + ["spconv"] * (setting.peer is not None)
        processes = {name: stack.enter_context(Process(folder, name)) for name in libraries}
        for model, view in _VIEWS.items():
            scenes = scenes_of(setting.scans.points[view], _BATCH)
            for built in [process.build(model, scenes) for process in processes.values()]:
                built.result()
            share_weights(processes)
            started = [process.call(_first_results) for process in processes.values()]
            (voxels, features, loss), *others = [one.result() for one in started]
            row: Row = {"case": model, "voxels": voxels}
            for _, their_features, their_loss in others:
                got, want = torch.tensor(features), torch.tensor(their_features)
                row["feature error"] = require_close(model, got, want, 0.01)
                row["loss error"] = abs(loss / their_loss - 1)
            for amp in (False, True):
                steps: dict[str, Any] = {
                    f"{name} ms": lambda _, one=one, amp=amp: one.call(
                        Detector.train_step, amp
                    ).result()
                    for name, one in processes.items()
                }
                yield row | {"amp": amp} | wall_ms(steps, "cuda", setting.repeats)


GPU_SUITES = {"openpcdet": openpcdet}
