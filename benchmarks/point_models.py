"""The training loop of the SemanticKITTI config of each model on points."""

from collections.abc import Iterator
from contextlib import closing
from itertools import product

import torch

from mmsparse.engine import Trainer, load_config

from .jobs import CONFIGS, data_overrides, step_ms
from .setting import Setting
from .timing import Row

MODELS = ("paconv", "point_transformer", "stratified_transformer")
WARM_UP_STEPS = 6


def training(setting: Setting) -> Iterator[Row]:
    """Whole steps: reading, searches, both passes and the update."""
    for amp, name in product((False, "float16"), MODELS):
        path = CONFIGS / name / f"{name}_semantickitti.py"
        overrides = data_overrides(setting, path, "semantickitti") | {"amp": amp, "workers": 4}
        config = load_config(path, overrides)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with closing(Trainer(config)) as trainer:
            step_ms(trainer, WARM_UP_STEPS)
            row = {
                "case": name,
                "type": amp or "float32",
                "parameters": sum(one.numel() for one in trainer.model.parameters()),
                "step ms": step_ms(trainer, setting.repeats),
                "peak MiB": (torch.cuda.max_memory_allocated() - held) / 2**20,
            }
        del trainer
        yield row


GPU_SUITES = {"point-models": training}
