"""Our detectors beside OpenPCDet's on spconv: from points to boxes, and a training step.

OpenPCDet's half needs spconv, and a checkout in MMSPARSE_OPENPCDET. It computes in float32, its
default, and voxelises on the CPU, which its training step leaves to workers and is not timed for.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse.datasets.encoding import Encoding
from mmsparse.engine import load_config
from mmsparse.inference import Predictor, load_model

from .openpcdet import scenes_of
from .openpcdet_models import Detector, Process, checkout, share_matched
from .predict import varied
from .setting import Setting
from .timed_scenes import on_scenes, timed_training
from .timing import Row, Step, wall_ms

CASES = {  # our config: OpenPCDet's model, the scan, and the batch size of both
    "voxelnext_nuscenes": ("VoxelNeXt", "full", 4),
    "transfusion_nuscenes": ("TransFusion-L", "full", 4),
    "voxel_rcnn_kitti": ("Voxel R-CNN", "front", 2),
    "pv_rcnn_kitti": ("PV-RCNN", "front", 2),
}


@torch.no_grad()
def _save(detector: Detector, path: Path) -> None:
    for name, weight in detector.model.named_parameters():
        # Or VoxelNeXt's untrained boxes are kilometres long, or so high up that it drops them.
        if ".dim.1." in name or ".center_z.1." in name:
            weight.mul_(0.1)
    detector.fit_norms()
    torch.save({"model_state": detector.model.state_dict()}, path)


@torch.no_grad()
def _their_boxes(detector: Detector, points: np.ndarray) -> np.ndarray:
    """What its tools/demo.py does with a cloud."""
    from pcdet.datasets import DatasetTemplate
    from pcdet.models import load_data_to_gpu

    if detector.model.training:
        config = detector.config
        detector.dataset = DatasetTemplate(config.DATA_CONFIG, config.CLASS_NAMES, training=False)
        detector.model.eval()
    batch = detector.dataset.collate_batch([detector.dataset.prepare_data({"points": points})])
    load_data_to_gpu(batch)
    return detector.model(batch)[0][0]["pred_boxes"].cpu().numpy()


def compare(
    config: str,
    scan: np.ndarray,
    process: Process | None,
    repeats: int,
    overrides: Mapping[str, Any] = {},
    edit: Callable[[Any], None] | None = None,
) -> Iterator[Row]:
    """The rows of one config. `overrides` change ours, and `edit` OpenPCDet's."""
    name, _, batch_size = CASES[config]
    device, scenes = "cuda" if torch.cuda.is_available() else "cpu", scenes_of(scan, batch_size)
    run = {**on_scenes(config, scenes), "batch_size": batch_size, **overrides}
    step: Row = {"case": config, "work": f"a step of {batch_size}"}
    step["mmsparse ms"], step["MiB"], module = timed_training(config, run, repeats)
    step["float32 ms"] = timed_training(config, {**run, "amp": False}, repeats)[0]

    width = module.in_channels
    clouds = varied(scan, width)
    predict: Row = {"case": config, "work": "points to boxes"}
    if process is not None:  # both predict with the same weights
        process.build(name, scenes, edit).result()
        with tempfile.TemporaryDirectory() as folder:
            process.call(_save, path := Path(folder, "theirs.pth")).result()
            module = load_model(path, load_config(config, overrides)).module
    encoding = Encoding({"intensity": 1}, zeros=width - 4)
    half = Predictor(module, encoding, dtype="float16" if device == "cuda" else "float32")
    exact = Predictor(module, encoding, dtype="float32")
    calls: dict[str, Step] = {
        "mmsparse ms": lambda i: half.predict(clouds[i % len(clouds)], check=False),
        "float32 ms": lambda i: exact.predict(clouds[i % len(clouds)], check=False),
    }
    found = calls["float32 ms"](0).boxes
    predict["boxes"] = len(found)
    if process is not None:
        calls["spconv ms"] = lambda i: process.call(_their_boxes, clouds[i % len(clouds)]).result()
        ours, theirs = (boxes[:, [0, 1, 3, 4, 5]] for boxes in (found, calls["spconv ms"](0)))
        predict["share within 0.05"] = share_matched(ours, theirs, 0.05)
    for index in range(len(clouds) if device == "cuda" else 0):  # the graphs grow to fit each
        calls["mmsparse ms"](index), calls["float32 ms"](index)
    yield predict | wall_ms(calls, device, repeats)
    if process is not None:
        theirs_step = {"spconv ms": lambda _: process.call(Detector.train_step).result()}
        step |= wall_ms(theirs_step, device, repeats)
    yield step


def detectors(setting: Setting) -> Iterator[Row]:
    folder = checkout() if setting.peer is not None else None
    with Process(folder, "spconv") if folder else contextlib.nullcontext() as process:
        for config, (_, view, _) in CASES.items():
            yield from compare(config, setting.scans.points[view], process, setting.repeats)


GPU_SUITES = {"detectors": detectors}
