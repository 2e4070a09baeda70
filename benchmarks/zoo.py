"""Every shipped config as it is: training steps a second, latency and memory."""

import gc
from collections.abc import Iterator
from typing import Any

import torch

from mmsparse.datasets.encoding import Encoding
from mmsparse.engine import load_config
from mmsparse.inference import Predictor

from .jobs import CONFIGS
from .openpcdet import scenes_of
from .predict import varied
from .setting import Setting
from .timed_scenes import on_scenes, timed_training
from .timing import Row, wall_ms

ROOM_SCALE = [0.1, 0.1, 0.1, 1]  # a street, shrunk to a room's size and density


def measure(config: str, setting: Setting) -> Row:
    """It trains on the config's own data set if `setting.data` has that."""
    data_set, run = config.rpartition("_")[2], load_config(config)
    scan = setting.scans.points["front" if data_set == "kitti" else "full"]
    if data_set == "s3dis":
        scan = (scan * ROOM_SCALE).astype(scan.dtype)
    real = setting.data is not None and (setting.data / data_set).is_dir()
    if real and data_set != "nuscenes":  # a folder of loose scans may have that name
        data = {"data_root": f"{setting.data}/{data_set}"}
    else:
        data = on_scenes(config, scenes_of(scan, run.batch_size))
    ms, memory, model = timed_training(config, data, setting.repeats)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for part in model.modules():
        if hasattr(part, "score_threshold"):
            part.score_threshold = 0.0  # barely trained, it would leave NMS nothing to do
    encoding = Encoding({"intensity": 1}, zeros=model.in_channels - 4)
    dtype: Any = run.amp if run.amp and device == "cuda" else "float32"
    predictor, clouds = Predictor(model, encoding, dtype=dtype), varied(scan, model.in_channels)
    clouds.sort(key=len, reverse=True)  # the first sizes the graph
    call = {"predict ms": lambda i: predictor.predict(clouds[i % len(clouds)], check=False)}
    row: Row = {"case": config, "data": "real" if "data_root" in data else "copies of a scan"}
    row |= {"batch": run.batch_size, "steps/s": 1e3 / ms, "training MiB": memory}
    return row | {"type": dtype} | wall_ms(call, device, setting.repeats)


def zoo(setting: Setting) -> Iterator[Row]:
    for path in sorted(CONFIGS.glob("*/*.py")):
        if path.parent.name != "demo":
            yield measure(path.stem, setting)
            gc.collect()  # or the next one's memory is counted from too high a start


GPU_SUITES = {"zoo": zoo}
