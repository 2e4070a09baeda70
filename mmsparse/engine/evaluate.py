"""Scoring a model on a dataset."""

from typing import Any

import torch

from mmsparse.engine import loader, tree
from mmsparse.engine.checkpoint import load_checkpoint, load_weights
from mmsparse.engine.config import RunConfig
from mmsparse.engine.schema import build_section
from mmsparse.models import Batch, Model
from mmsparse.utils.files import StrPath
from mmsparse.utils.progress import track

SAMPLES_PER_WORKER = 100  # fewer are read sooner than a worker starts

# Weights trained with other values of these still load, and then predict nonsense.
_BOUND_TO_WEIGHTS = {"classes", "point_range", "voxel_size", "anchors", "centred", "strides"}


class Evaluator:
    """The config's validation data and metric. Making one checks the data."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._metric = build_section("metric", config.metric)
        self._dataset = build_section("val_dataset", config.val_dataset)
        self._dataset.check()

    def __call__(self, model: Model) -> dict[str, Any]:
        """The scores, which the metric also logs. Leaves `model` in evaluation mode."""
        device, count = next(model.eval().parameters()).device, len(self._dataset)
        amp = self._config.amp_dtype(device)
        workers = loader.choose_workers(self._config.workers, device)
        samples = loader.evaluation_samples(
            self._dataset, min(workers, count // SAMPLES_PER_WORKER)
        )
        with torch.no_grad(), torch.autocast(device.type, amp, enabled=amp is not None):
            # One at a time: a segmentor's grid, and so its output, depends on the whole batch.
            for _, sample in zip(track(range(count), "Evaluating"), samples, strict=True):
                try:
                    predictions = model.predict(model.prepare(Batch.pack([sample])))
                except FloatingPointError as error:
                    raise FloatingPointError(f"sample {sample['id']}: {error}") from error
                self._metric.process([sample], predictions)
        return self._metric.evaluate(count)


def evaluate_checkpoint(config: RunConfig, checkpoint: StrPath) -> dict[str, Any]:
    """The metrics of a checkpoint on the config's `val_dataset`."""
    model = restore_model(config, checkpoint)
    return Evaluator(config)(model)


def restore_model(config: RunConfig, checkpoint: StrPath) -> Model:
    """The config's model with the checkpoint's weights, in evaluation mode on its device."""
    contents = load_checkpoint(checkpoint)
    _check_agreement(config, contents["config"])
    model = build_section("model", config.model)
    load_weights(model, contents["state_dict"])
    return model.to(config.torch_device()).eval()


def _check_agreement(config: RunConfig, stored: dict[str, Any]) -> None:
    trained = tree.resolve(stored, stored)
    asked = {name for key in config.overridden for name in key.split(".")}
    for key, now, then in tree.differences(config.model, trained.get("model"), "model"):
        if bound := (_BOUND_TO_WEIGHTS - asked) & set(key.split(".")):
            raise ValueError(
                f"the checkpoint was trained with {key}={then}, but the config has {now}: use "
                f"the config.py beside the checkpoint, or override {bound.pop()}"
            )
    # Repeating the training's own overrides is harmless; any other would change nothing.
    needed = {name: config.source.get(name) for name in ("model", "val_dataset", "metric")}
    read = {*needed, "amp", "device", "workers", *tree.references(needed)}
    for key in sorted(config.overridden):
        name = key.partition(".")[0]
        if name not in read and config.source.get(name) != stored.get(name):
            raise ValueError(f"{key} only affects training, so it would change nothing here")
