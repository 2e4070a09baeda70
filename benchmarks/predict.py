"""`load_model(...).predict`, from a NumPy array on the host to the result there."""

import contextlib
import io
import multiprocessing
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmsparse.__main__ import main
from mmsparse.checkpoints.files import save_checkpoint
from mmsparse.config.run_config import unread_keys
from mmsparse.config.schema import build_section
from mmsparse.datasets.input_spread import InputSpread
from mmsparse.engine import load_config
from mmsparse.inference import Predictor, load_model
from mmsparse.io import read_points
from mmsparse.models import Batch

from .jobs import CONFIGS
from .setting import Setting
from .timing import Row, gpu_ms, wall_ms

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
TILE_POINTS = 10_000_000


def varied(scan: np.ndarray, width: int) -> list[np.ndarray]:
    """(N, width) copies of a scan, each turned a little and short of up to 5% of its points."""
    rng, clouds = np.random.default_rng(0), []
    for angle, lost in rng.uniform([-0.3, 0.0], [0.3, 0.05], (CLOUDS, 2)):
        points = np.pad(scan[rng.random(len(scan)) >= lost, :4], ((0, 0), (0, width - 4)))
        turned = (points[:, 0] + 1j * points[:, 1]) * np.exp(1j * angle)
        points[:, 0], points[:, 1] = turned.real, turned.imag
        clouds.append(points)
    return clouds


def save_seeded(config: Path, scan: np.ndarray, path: Path, **overrides: Any) -> list[np.ndarray]:
    """Saves a checkpoint with random weights whose norms suit the scan. Returns clouds for it."""
    section, threshold = load_config(config).model, "model.bbox_head.score_threshold"
    if "bbox_head" in section and threshold not in unread_keys(section):
        overrides[threshold] = 0.0  # untrained, a detector would leave NMS nothing to do
    run = load_config(config, overrides)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = build_section("model", run.model).to(device).eval()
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


def _wall_times(model: Predictor, clouds: list[np.ndarray], repeats: int) -> Row:
    eager = Predictor(model.module, model.encoding, cuda_graph=False)
    for cloud in clouds:
        model.predict(cloud)
    row = wall_ms({"ms": lambda i: model.predict(clouds[i % CLOUDS])}, "cuda", repeats)
    row |= wall_ms({"eager float32 ms": lambda i: eager.predict(clouds[i % CLOUDS])}, "cuda", 8)
    return row | {
        "ms each in a list": wall_ms({"": lambda _: model.predict(clouds)}, "cuda", 4)[""] / CLOUDS
    }


def _gpu_ms(model: Predictor, clouds: list[np.ndarray]) -> float:
    return gpu_ms(lambda i: model.predict(clouds[i]), 4)


def latency(setting: Setting) -> Iterator[Row]:
    """With default settings, and point counts that change from call to call."""
    timed = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (config, view) in MODELS.items():
            path = Path(folder, "model.pth")
            clouds = save_seeded(CONFIGS / config, setting.scans.points[view], path)
            model = load_model(path)
            row = {
                "case": name,
                "points": len(clouds[0]),
                "type": str(model.dtype).removeprefix("torch."),
            }
            timed.append((row | _wall_times(model, clouds, setting.repeats), model, clouds))
    # Last, since graphs launch slowly once the profiler has run in a process.
    for row, model, clouds in timed:
        yield row | {"GPU ms": _gpu_ms(model, clouds)}


def _start_cuda() -> None:
    torch.cuda.synchronize()


def _first_call_s(path: Path, cloud: np.ndarray) -> float:
    model = load_model(path)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.predict(cloud)
    return time.perf_counter() - start


def first_call(setting: Setting) -> Iterator[Row]:
    """Each in a new process, in which CUDA has started and nothing has run."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pools = [stack.enter_context(spawn.Pool(1, _start_cuda)) for _ in MODELS]
        for pool in pools:
            pool.apply_async(_start_cuda).wait()
        for pool, (name, (config, view)) in zip(pools, MODELS.items(), strict=True):
            path = Path(folder, "model.pth")
            clouds = save_seeded(CONFIGS / config, setting.scans.points[view], path)
            yield {"case": name, "s": pool.apply(_first_call_s, (path, clouds[0]))}


def _command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(list(map(str, arguments))):
            raise RuntimeError(f"mmsparse {arguments[0]} failed")


def tiles(setting: Setting) -> Iterator[Row]:
    """The command on copies of classified LAZ tiles, with the model that `init` gives them."""
    first = None if setting.data is None else min(setting.data.rglob("*.laz"), default=None)
    if first is None:
        print("predict-tiles needs a folder of classified .laz files in --data", file=sys.stderr)
        return
    sources = sorted(first.parent.glob("*.laz"))
    points = sum(len(read_points(source)) for source in sources)
    copies = -(TILE_POINTS // -points)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "new").mkdir()
        for copy in range(copies):
            for source in sources:
                shutil.copy(source, folder / "new" / f"{copy}_{source.name}")
        _command("init", first.parent, "--out", folder / "site.py")
        _command("train", folder / "site.py", "--work-dir", folder, "--max-steps", 20)
        start = time.perf_counter()
        _command(
            "predict", folder / "latest.pth", folder / "new", "-o", folder / "out", "--pictures", 0
        )
        seconds = time.perf_counter() - start
    total = copies * points
    yield {"case": f"{copies * len(sources)} tiles", "points": total, "points/s": total / seconds}


GPU_SUITES = {"predict": latency, "first-predict": first_call}
CPU_SUITES = {"predict-tiles": tiles}  # on the GPU, if there is one
