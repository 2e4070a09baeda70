"""OpenPCDet's own detectors, from the checkout that MMSPARSE_OPENPCDET names.

OpenPCDet picks its sparse library as it is imported, so each library gets a `Process`.
"""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse import compat
from mmsparse.compat.aliases import KEEP_VARIABLE

VARIABLE = "MMSPARSE_OPENPCDET"
CONFIGS = {
    "SECOND": "kitti_models/second.yaml",
    "PointPillars": "kitti_models/pointpillar.yaml",
    "CenterPoint": "nuscenes_models/cbgs_voxel0075_res3d_centerpoint.yaml",
    "VoxelNeXt": "nuscenes_models/cbgs_voxel0075_voxelnext.yaml",
    "TransFusion-L": "nuscenes_models/transfusion_lidar.yaml",
    "Voxel R-CNN": "kitti_models/voxel_rcnn_car.yaml",
    "PV-RCNN": "kitti_models/pv_rcnn.yaml",
    "Part-A2": "kitti_models/PartA2.yaml",
    "PointRCNN": "kitti_models/pointrcnn.yaml",
    "BEVFusion": "nuscenes_models/bevfusion.yaml",
}

Scene = tuple[np.ndarray, np.ndarray]  # points (N, 4), and cars (M, 7) whose z is the centre


def checkout() -> Path | None:
    return Path(os.environ[VARIABLE]).expanduser().resolve() if os.environ.get(VARIABLE) else None


def enter(folder: Path, library: str) -> None:
    """Makes `pcdet` importable here, on our extensions and on "mmsparse" or the real "spconv"."""
    if not (folder / "pcdet/models").is_dir():
        raise FileNotFoundError(f"{VARIABLE} names {folder}, which is no checkout of OpenPCDet")
    os.environ[KEEP_VARIABLE] = "spconv" if library == "spconv" else ""
    compat.install()
    if not torch.cuda.is_available():
        _leave_tensors_on_the_cpu()
    sys.dont_write_bytecode = True
    sys.path[:0] = [str(folder), str(folder / "tools")]
    os.chdir(folder / "tools")  # its configs name each other from there


def _leave_tensors_on_the_cpu() -> None:
    """OpenPCDet's Python asks for CUDA by name, though all that it calls here has a CPU kernel."""
    patched: Any = torch
    patched.Tensor.cuda = lambda tensor, *_, **__: tensor
    patched.cuda.FloatTensor, patched.cuda.IntTensor = torch.FloatTensor, torch.IntTensor


class Detector:
    """A model with seeded weights, its optimiser, and `scenes` as its own pipeline batches them."""

    def __init__(
        self, name: str, scenes: Sequence[Scene], edit: Callable[[Any], None] | None = None
    ) -> None:
        from easydict import EasyDict
        from pcdet.config import cfg_from_yaml_file
        from pcdet.datasets import DatasetTemplate
        from pcdet.models import build_network
        from train_utils.optimization import build_optimizer

        self.config = config = cfg_from_yaml_file(f"cfgs/{CONFIGS.get(name, name)}", EasyDict())
        data = config.DATA_CONFIG
        data.DATA_AUGMENTOR.AUG_CONFIG_LIST = []
        data.DATA_PROCESSOR = [step for step in data.DATA_PROCESSOR if "image" not in step.NAME]
        if "IMAGE_BACKBONE" in config.MODEL:
            config.MODEL.IMAGE_BACKBONE.INIT_CFG = None  # names a file of trained weights
        if edit is not None:
            edit(config)
        np.random.seed(0)
        torch.manual_seed(0)
        self.dataset = DatasetTemplate(data, config.CLASS_NAMES, training=True)
        self.batch = self.dataset.collate_batch([self._sample(*scene) for scene in scenes])
        self.model = build_network(config.MODEL, len(config.CLASS_NAMES), self.dataset)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.optimizer = build_optimizer(self.model, config.OPTIMIZATION)

    def _sample(self, points: np.ndarray, cars: np.ndarray) -> dict[str, Any]:
        data = self.config.DATA_CONFIG
        columns = len(data.POINT_FEATURE_ENCODING.src_feature_list)
        sample = {
            "points": np.pad(points, ((0, 0), (0, columns - 4))),
            "gt_boxes": np.pad(cars, ((0, 0), (0, 2 if data.get("PRED_VELOCITY") else 0))),
            "gt_names": np.array(self.config.CLASS_NAMES[:1] * len(cars)),
        }
        if "CAMERA_CONFIG" in data:
            sample |= _made_up_cameras(*data.CAMERA_CONFIG.IMAGE.FINAL_DIM)
        return self.dataset.prepare_data(sample)

    def on_device(self) -> dict[str, Any]:
        from pcdet.models import load_data_to_gpu

        batch = dict(self.batch)
        load_data_to_gpu(batch)
        return batch

    def train_step(self, amp: bool = False) -> float:
        """What its tools/train.py does with a batch, but for scaling the loss. Returns the loss."""
        self.model.train()
        self.optimizer.zero_grad()
        with torch.autocast("cuda") if amp else contextlib.nullcontext():
            loss = self.model(self.on_device())[0]["loss"].mean()
        loss.backward()
        clip = self.config.OPTIMIZATION.GRAD_NORM_CLIP
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def fit_norms(self) -> None:
        """Sets the batch norms' statistics to the batch's. Untrained, features would fade away."""
        self.model.train()
        batch = self.on_device()
        for module in self.model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = 1.0
        for part in self.model.module_list:
            batch = part(batch)

    @torch.no_grad()
    def predict(self) -> tuple[np.ndarray | None, list[np.ndarray]]:
        """The sparse backbone's features by site, and each scene's boxes with their scores last."""
        batch = self.on_device()
        self.model.eval()
        for module in self.model.modules():
            if hasattr(module, "indice_key") and not torch.cuda.is_available():
                module.train()  # on the CPU, spconv can add a bias only so
        found = self.model(batch)[0]
        boxes = [torch.cat([one["pred_boxes"], one["pred_scores"][:, None]], 1) for one in found]
        encoded = batch.get("encoded_spconv_tensor")
        features = None if encoded is None else encoded.features[by_site(encoded)].cpu().numpy()
        return features, [one.cpu().numpy() for one in boxes]


def by_site(x: Any) -> torch.Tensor:
    """The rows of a sparse tensor, in the order of their coordinates."""
    return torch.from_numpy(np.lexsort(x.indices.cpu().numpy().T[::-1])).to(x.indices.device)


def _made_up_cameras(height: int, width: int) -> dict[str, Any]:
    """Six cameras that look all around, and see noise."""
    lens = np.eye(4)
    lens[:2, :3] = [[width, 0, width / 2], [0, width, height / 2]]
    poses = np.tile(np.eye(4), (6, 1, 1))
    for pose, angle in zip(poses, np.arange(6) * np.pi / 3, strict=True):
        cos, sin = np.cos(angle), np.sin(angle)
        pose[:3, :3] = [[sin, 0, cos], [-cos, 0, sin], [0, -1, 0]]
    return {
        "camera_imgs": list(torch.randn(6, 3, height, width)),
        "camera_intrinsics": np.tile(lens, (6, 1, 1)),
        "camera2lidar": poses,
        "lidar2image": lens @ np.linalg.inv(poses),
        "img_aug_matrix": np.tile(np.eye(4), (6, 1, 1)),
    }


def share_matched(got: np.ndarray, want: np.ndarray, tolerance: float) -> float:
    """The share of the rows of the longer list that have a close row in the other."""
    distances = np.abs(got[:, None] - want).max(2, initial=0)
    return float((distances.min(1, initial=np.inf) <= tolerance).sum() / max(distances.shape))


class Process(ProcessPoolExecutor):
    """A process that has entered the checkout. `submit` runs a function there."""

    def __init__(self, folder: Path, library: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), enter, (folder, library))

    def build(self, *arguments: Any) -> "Future[None]":
        """Makes `Detector(*arguments)` there, in place of the one before."""
        return self.submit(_build, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        """Runs `function(detector, *arguments)` there."""
        return self.submit(_call, function, *arguments)


_detector: list[Detector] = []


def _build(*arguments: Any) -> None:
    _detector[:] = [Detector(*arguments)]


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_detector[0], *arguments)
