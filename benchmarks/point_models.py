"""The training loop of each point model's SemanticKITTI config."""

import time
from collections.abc import Iterator
from contextlib import closing

import torch

from mmsparse.engine import Trainer, load_config

from .jobs import CONFIGS, _overrides
from .setting import Setting
from .timing import Row

MODELS = ("paconv", "point_transformer", "stratified_transformer", "point_transformer_v3")
WARM_UP_STEPS = 10


def _step_ms(trainer: Trainer, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    trainer.read_log()  # waits for the device
    return 1e3 * (time.perf_counter() - start) / steps


def training(setting: Setting) -> Iterator[Row]:
    """Whole steps: reading, searches, both passes and the update."""
    for name in MODELS:
        path = CONFIGS / name / f"{name}_semantickitti.py"
        config = load_config(path, _overrides(setting, path, "semantickitti") | {"workers": 4})
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with closing(Trainer(config)) as trainer:
            _step_ms(trainer, WARM_UP_STEPS)
            row = {
                "case": name,
                "parameters": sum(one.numel() for one in trainer.model.parameters()),
                "step ms": _step_ms(trainer, setting.repeats),
                "peak MiB": (torch.cuda.max_memory_allocated() - held) / 2**20,
            }
        del trainer
        yield row


GPU_SUITES = {"point-models": training}
