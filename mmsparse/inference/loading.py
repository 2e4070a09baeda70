"""From a checkpoint to a predictor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mmsparse.checkpoints.files import load_checkpoint, load_weights
from mmsparse.checkpoints.restore import is_foreign_checkpoint, restore_foreign_model, restore_model
from mmsparse.config import schema, tree
from mmsparse.config.run_config import RunConfig, choose_device, load_config
from mmsparse.datasets.encoding import direction_columns
from mmsparse.datasets.input_spread import InputSpread
from mmsparse.inference.precision import DTypeName, choose_dtype, trained_dtype
from mmsparse.inference.predictor import Predictor
from mmsparse.registry import SCOPE, default_scope
from mmsparse.structures import Field
from mmsparse.utils.files import StrPath


def load_model(
    checkpoint: StrPath,
    config: StrPath | Mapping[str, Any] | RunConfig | None = None,
    device: str | torch.device | None = None,
    dtype: DTypeName = None,
    vote: bool = False,
) -> Predictor:
    """Returns a trained model, ready to `predict`. Nothing in the checkpoint is run as code.

    Args:
        checkpoint: One of ours, or with a `config` one that `mmsparse convert` reads.
        config: By default the one in the checkpoint. Parts of your own need either this, or their
            package imported.
        device: By default the GPU, if there is one.
        dtype: "float32", "float16" or "bfloat16". By default the type that it was trained in. The
            CPU computes in float32.
        vote: Predict every copy of a cloud that the config's `model.test_augmentation` asks for,
            and let them vote.
    """
    target = choose_device(None if device is None else str(device))
    foreign = is_foreign_checkpoint(checkpoint)
    contents = {} if foreign else load_checkpoint(checkpoint)
    if config is None:
        if foreign:
            raise ValueError(
                f"{checkpoint} is another project's: give our config of that model too"
            )
        settings = tree.resolve(contents["config"], contents["config"])
        schema.check_registered(settings.get("model"), "model")
        with default_scope(SCOPE):
            module = schema.build_section("model", settings.get("model"))
        load_weights(module, contents["state_dict"])
    else:
        run = config if isinstance(config, RunConfig) else load_config(config)
        settings = run.resolved()
        if foreign:
            module, contents = restore_foreign_model(run, checkpoint)
        else:
            module = restore_model(replace(run, device="cpu"), contents)
    dataset = settings.get("train_dataset") or settings.get("val_dataset") or {}
    encoding = schema.encoding_of(dataset, module)
    if vote:
        if getattr(module, "test_augmentation", None) is None:
            raise ValueError(
                "voting needs model.test_augmentation: add that to a copy of the run's config.py, "
                "and give it as the config (--config)"
            )
        directions = direction_columns(encoding.fields, dataset.get("vectors", ()))
        module.voting = Field("point", directions)
    dtype = choose_dtype(dtype, target, trained_dtype(settings, contents))
    spread, cuda_graph = InputSpread.stored_in(contents), settings.get("cuda_graph", True)
    return Predictor(module.to(target), encoding, spread, dtype, cuda_graph)
