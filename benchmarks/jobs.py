"""The training loop of tools/train.py."""

import copy
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from mmsparse.config import tree
from mmsparse.datasets import SimulatedDataset
from mmsparse.engine import Trainer, load_config
from mmsparse.registry import DATASETS

from .setting import Setting
from .timing import Row, Step, kernel_spans

CONFIGS = Path(__file__).parents[1] / "configs"
SECOND = CONFIGS / "second/second_kitti.py"
MINKUNET = CONFIGS / "minkunet/minkunet34_semantickitti.py"


@DATASETS.register_module()
class CastOnceDataset(SimulatedDataset):
    """Casting a scene takes far longer than reading one, so each is cast before the first step."""

    def check(self) -> None:
        self._scenes = [SimulatedDataset.load(self, index) for index in range(len(self))]
        super().check()

    def load(self, index: int) -> dict[str, Any]:
        return copy.deepcopy(self._scenes[index])


def data_overrides(setting: Setting, config: Path, folder: str) -> dict[str, Any]:
    if setting.data is not None and (setting.data / folder).is_dir():
        return {"data_root": str(setting.data / folder)}
    scenes = {"type": "CastOnceDataset", "split": "train", "length": 24, "beams": 64, "radius": 70}
    pipeline = load_config(config).resolved()["train_dataset"]["pipeline"]
    if config == SECOND:
        return {"train_dataset": scenes | {"classes": "${classes}", "pipeline": pipeline}}
    for _, step in tree.walk(pipeline, ""):
        if isinstance(step, dict) and "paste_classes" in step:
            step["paste_classes"] = ["Car"]
    scenes |= {"classes": "${classes}", "task": "segmentation", "azimuths": 2048}
    classes = ["Car", "Ground", "Building", "Vegetation"]
    return {"classes": classes, "train_dataset": scenes | {"pipeline": pipeline}}


def _busy_ms(step: Step, repeats: int) -> float:
    """For how long in a step any stream has work running."""
    busy = reached = 0.0
    for _, start, end in sorted(kernel_spans(step, repeats), key=lambda span: span[1]):
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return busy / repeats


def step_ms(trainer: Trainer, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    trainer.read_log()  # waits for the device
    return 1e3 * (time.perf_counter() - start) / steps


def _throughput(trainer: Trainer) -> Row:
    step_ms(trainer, 30)
    # Profiling slows the host, so the wall time is taken without it.
    wall, busy = step_ms(trainer, 100), _busy_ms(lambda _: trainer.step(), 20)
    return {"steps/s": 1e3 / wall, "step ms": wall, "busy ms": busy, "% busy": 100 * busy / wall}


def training(setting: Setting) -> Iterator[Row]:
    jobs = ("SECOND", SECOND, "kitti"), ("MinkUNet34", MINKUNET, "semantickitti")
    for name, path, folder in jobs:
        overrides = data_overrides(setting, path, folder)
        config = load_config(path, overrides)
        with closing(Trainer(config)) as trainer:
            data = "real" if "data_root" in overrides else "simulated"
            yield {"case": name, "data": data, "batch": config.batch_size, **_throughput(trainer)}
