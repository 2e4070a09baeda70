"""Training steps of mmdetection3d and Pointcept, unedited, on our spconv face and on spconv."""

import contextlib
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse import compat
from mmsparse.compat.aliases import KEEP_VARIABLE

from .openpcdet import scenes_of
from .setting import Setting
from .timing import Row, wall_ms

Loss = Callable[[], torch.Tensor]
_step: list[Callable[[], float]] = []


def _second(scan: np.ndarray) -> tuple[Any, Loss]:
    """mmdetection3d's, on a batch of six."""
    import mmdet3d.models
    from mmdet3d.registry import MODELS
    from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes
    from mmengine import Config, DefaultScope
    from mmengine.structures import InstanceData

    DefaultScope.get_instance("benchmark", scope_name="mmdet3d")
    path = ".mim/configs/second/second_hv_secfpn_8xb6-80e_kitti-3d-3class.py"
    model = MODELS.build(Config.fromfile(Path(mmdet3d.__file__).parent / path).model).cuda()
    data: Any = {"inputs": {"points": []}, "data_samples": []}
    for points, cars in scenes_of(scan, 6):
        boxes, labels = (
            LiDARInstance3DBoxes(cars, origin=(0.5, 0.5, 0.5)),
            torch.full((len(cars),), 2),
        )
        sample = Det3DDataSample(gt_instances_3d=InstanceData(bboxes_3d=boxes, labels_3d=labels))
        data["inputs"]["points"].append(torch.from_numpy(points))
        data["data_samples"].append(sample)
    return model, lambda: model.parse_losses(
        model(**model.data_preprocessor(data, True), mode="loss")
    )[0]


def _spunet(scan: np.ndarray) -> tuple[Any, Loss]:
    """Pointcept's, on four scans that are mixed in pairs, so that sites repeat."""
    import pointcept
    from pointcept.models import build_model
    from pointcept.utils.config import Config

    path = (
        Path(pointcept.__file__).parents[1] / "configs/semantic_kitti/semseg-spunet-v1m1-0-base.py"
    )
    model, cells, kept = build_model(Config.fromfile(str(path)).model).cuda(), [], []
    for points, _ in scenes_of(scan, 4):
        grid = np.floor(points[:, :3] / 0.05).astype(np.int64)
        first = np.unique(grid, axis=0, return_index=True)[1]
        cells.append(grid[first] - grid.min(0))
        kept.append(points[first])
    batch = {
        "grid_coord": np.concatenate(cells),
        "feat": np.concatenate(kept),
        "segment": (np.concatenate(kept)[:, 3] * 18).astype(np.int64),
        "offset": np.cumsum([len(one) for one in kept])[1::2].copy(),
    }
    on_device = {key: torch.from_numpy(value).cuda() for key, value in batch.items()}
    return model, torch.autocast("cuda")(lambda: model(on_device)["loss"])


CASES = {  # the package, the model and its loss, and the scan
    "mmdetection3d SECOND, float32": ("mmdet3d", _second, "front"),
    "Pointcept SpUNet, float16": ("pointcept", _spunet, "full"),
}


def _enter(library: str) -> None:
    os.environ[KEEP_VARIABLE] = "spconv" if library == "spconv" else ""
    compat.install()


def _build(case: str, scan: np.ndarray) -> None:
    torch.manual_seed(0)
    model, loss_of = CASES[case][1](scan)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.item()

    _step[:] = [step]
    step()


def _take_step() -> float:
    return _step[0]()


def projects(setting: Setting) -> Iterator[Row]:
    """For the projects that can be imported. Each picks its library once, so each has a process."""
    libraries = ["mmsparse"] + ["spconv"] * (setting.peer is not None)
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _enter, (name,)))
            for name in libraries
        }
        for case, (package, _, view) in CASES.items():
            if importlib.util.find_spec(package) is None:
                print(f"Leaving out {case}, since {package} is not installed", file=sys.stderr)
                continue
            scan = setting.scans.points[view]
            for built in [pool.submit(_build, case, scan) for pool in pools.values()]:
                built.result()
            steps: dict[str, Any] = {
                f"{name} ms": lambda _, pool=pool: pool.submit(_take_step).result()
                for name, pool in pools.items()
            }
            yield {"case": case, **wall_ms(steps, "cuda", setting.repeats)}


GPU_SUITES = {"projects": projects}
