"""`load_model(...).predict`, from a NumPy array on the host to the result there."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.schema import build_section
from mmsparse.datasets.input_spread import InputSpread
from mmsparse.engine import load_config
from mmsparse.inference import load_model
from mmsparse.models import Batch

from .jobs import CONFIGS
from .setting import Setting
from .timing import Row, kernel_spans, wall_ms

MODELS = {  # the config, and the scan
    "PointPillars": ("pointpillars/pointpillars_kitti.py", "front"),
    "SECOND": ("second/second_kitti.py", "front"),
    "CenterPoint, nuScenes": ("centerpoint/centerpoint_nuscenes.py", "full"),
    "MinkUNet34": ("minkunet/minkunet34_semantickitti.py", "full"),
    "Point Transformer V3": ("point_transformer_v3/point_transformer_v3_semantickitti.py", "full"),
    "Point Transformer": ("point_transformer/point_transformer_semantickitti.py", "full"),
    "Stratified": ("stratified_transformer/stratified_transformer_semantickitti.py", "full"),
    "PAConv": ("paconv/paconv_semantickitti.py", "full"),
}
CLOUDS = 16


def varied(scan: np.ndarray, width: int) -> list[np.ndarray]:
    """(N, width) copies of a scan, each turned a little and short of up to 5% of its points."""
    rng, clouds = np.random.default_rng(0), []
    for angle, lost in zip(*rng.uniform([[-0.3], [0]], [[0.3], [0.05]], (2, CLOUDS)), strict=True):
        points = np.pad(scan[rng.random(len(scan)) >= lost, :4], ((0, 0), (0, width - 4)))
        turned = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * angle)
        points[:, 0], points[:, 1] = turned.real, turned.imag
        clouds.append(points)
    return clouds


def save_seeded(config: Path, scan: np.ndarray, path: Path) -> list[np.ndarray]:
    """Saves a checkpoint with random weights whose norms suit the scan. Returns clouds for it."""
    detects = "bbox_head" in load_config(config).model
    # Untrained, a detector would leave NMS nothing to do.
    run = load_config(config, {"model.bbox_head.score_threshold": 0.0} if detects else {})
    torch.manual_seed(0)
    model: Any = build_section("model", run.model).cuda().eval()
    clouds = varied(scan, model.in_channels)
    voxels = model.prepare(Batch.pack([{"points": clouds[0]}])).voxels
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(voxels)
    spread: Any = InputSpread.measure(clouds[:4])
    weights = model.state_dict()
    save_checkpoint(
        path, {"config": run.source, "state_dict": weights, "input_spread": asdict(spread)}
    )
    return clouds


def _row(path: Path, clouds: list[np.ndarray], repeats: int) -> Row:
    model, eager = load_model(path), load_model(path, dtype="float32")
    eager._passes.cuda_graph = False
    start = time.perf_counter()
    model.predict(clouds[0])
    first = time.perf_counter() - start
    model.predict(clouds)
    steps = {
        "ms": lambda i: model.predict(clouds[i % CLOUDS]),
        "eager float32 ms": lambda i: eager.predict(clouds[i % CLOUDS]),
    }
    spans = kernel_spans(steps["ms"], 4)
    in_a_list = wall_ms({"": lambda _: model.predict(clouds)}, "cuda", 4)[""] / CLOUDS
    return {
        "points": len(clouds[0]),
        "type": str(model.dtype).removeprefix("torch."),
        **wall_ms(steps, "cuda", repeats),
        "GPU ms": sum(end - start for _, start, end in spans) / 4,
        "ms each in a list": in_a_list,
        "first call s": first,
    }


def latency(setting: Setting) -> Iterator[Row]:
    """With default settings, and point counts that change from call to call."""
    with tempfile.TemporaryDirectory() as folder:
        for name, (config, view) in MODELS.items():
            path = Path(folder, "model.pth")
            clouds = save_seeded(CONFIGS / config, setting.scans.points[view], path)
            yield {"case": name, **_row(path, clouds, setting.repeats)}
