"""Scoring a model on a dataset."""

from itertools import chain
from typing import Any

import torch

from mmsparse.engine import loader, ranks, tree
from mmsparse.engine.checkpoint import load_checkpoint, load_weights
from mmsparse.engine.config import RunConfig
from mmsparse.engine.schema import build_section
from mmsparse.models import Batch, Model
from mmsparse.utils.files import StrPath
from mmsparse.utils.progress import track

SAMPLES_PER_WORKER = 100  # fewer are read sooner than a worker starts

# Weights trained with other values of these still load, and then predict nonsense.
_BOUND_TO_WEIGHTS = {
    "classes",
    "point_range",
    "voxel_size",
    "anchors",
    "centred",
    "strides",
    "tasks",
}


class Evaluator:
    """The config's validation data and metric. Making one checks the data."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._ranks = config, ranks.join(config)
        with self._ranks.together():
            self._metric = build_section("metric", config.metric)
            self._dataset = build_section("val_dataset", config.val_dataset)
        self._ranks.check(self._dataset)

    def __call__(self, model: Model) -> dict[str, Any]:
        """The scores, which the metric also logs. Leaves `model` in evaluation mode."""
        metric, group, count = self._metric, self._ranks, len(self._dataset)
        # Consecutive shares, with no padding, give the metric each sample once and in order.
        start, stop = (count * rank // group.size for rank in (group.rank, group.rank + 1))
        with group.together():
            self._process(model.eval(), range(start, stop))
        if group.size == 1:
            return metric.evaluate(count)
        # mmengine would gather through a shared folder, and expects equal shares.
        results = list(chain(*group.gather(metric.results)))
        metric.results.clear()
        with group.together():
            scores = metric.compute_metrics(results) if group.leads else {}
        prefix = f"{metric.prefix}/" if metric.prefix else ""
        return {prefix + name: score for name, score in group.from_leader(scores).items()}

    def _process(self, model: Model, indices: range) -> None:
        device = next(model.parameters()).device
        amp = self._config.amp_dtype(device)
        workers = loader.choose_workers(self._config.workers, device)
        samples = loader.evaluation_samples(
            self._dataset, indices, min(workers, len(indices) // SAMPLES_PER_WORKER)
        )
        progress = track(indices, "Evaluating") if self._ranks.leads else indices
        with torch.no_grad(), torch.autocast(device.type, amp, enabled=amp is not None):
            # One at a time: a segmentor's grid, and so its output, depends on the whole batch.
            for _, sample in zip(progress, samples, strict=True):
                try:
                    predictions = model.predict(model.prepare(Batch.pack([sample])))
                except FloatingPointError as error:
                    raise FloatingPointError(f"sample {sample['id']}: {error}") from error
                self._metric.process([sample], predictions)


def evaluate_checkpoint(config: RunConfig, checkpoint: StrPath) -> dict[str, Any]:
    """The metrics of a checkpoint on the config's `val_dataset`."""
    with ranks.join(config).together():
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
