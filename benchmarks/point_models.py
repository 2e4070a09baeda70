"""The training loop of each point model's SemanticKITTI config."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import product

import torch

from mmsparse.engine import Trainer, load_config

from .jobs import CONFIGS, _overrides
from .setting import Setting
from .timing import Row

MODELS = ("paconv", "point_transformer", "stratified_transformer", "point_transformer_v3")
WARM_UP_STEPS = 6


def _step_ms(trainer: Trainer, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    trainer.read_log()  # waits for the device
    return 1e3 * (time.perf_counter() - start) / steps


def training(setting: Setting) -> Iterator[Row]:
    """Whole steps: reading, searches, both passes and the update."""
    for amp, name in product((False, "float16"), MODELS):
        path = CONFIGS / name / f"{name}_semantickitti.py"
        overrides = _overrides(setting, path, "semantickitti") | {"amp": amp, "workers": 4}
        config = load_config(path, overrides)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with closing(Trainer(config)) as trainer:
            _step_ms(trainer, WARM_UP_STEPS)
            row = {
                "case": name,
                "type": amp or "float32",
                "parameters": sum(one.numel() for one in trainer.model.parameters()),
                "step ms": _step_ms(trainer, setting.repeats),
                "peak MiB": (torch.cuda.max_memory_allocated() - held) / 2**20,
            }
        del trainer
        yield row


GPU_SUITES = {"point-models": training}
