"""A config's model with a checkpoint's weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmsparse.checkpoints import openpcdet, pointcept
from mmsparse.checkpoints.files import load_checkpoint, load_weights, save_checkpoint
from mmsparse.checkpoints.mmdet3d import is_mmdet3d_checkpoint, load_mmdet3d_weights
from mmsparse.config import tree
from mmsparse.config.run_config import RunConfig
from mmsparse.config.schema import build_section
from mmsparse.models import Model
from mmsparse.registry import default_scope
from mmsparse.utils.files import StrPath

_TEST_KEYS = ("custom_hooks", "default_hooks", "custom_imports", "default_scope")
# Weights trained with other values of these still load, and then predict nonsense.
_BOUND_TO_WEIGHTS = {
    "classes",
    "point_range",
    "voxel_size",
    "anchors",
    "centred",
    "absolute_xyz",
    "direction_offset",
    "strides",
    "tasks",
    "pooling",
    "rounding",
    "variant",
}


def restore_model(config: RunConfig, checkpoint: StrPath | Mapping[str, Any]) -> Model:
    """The config's model with the checkpoint's weights, in evaluation mode on its device."""
    contents = checkpoint if isinstance(checkpoint, Mapping) else load_checkpoint(checkpoint)
    _check_agreement(config, contents["config"])
    with default_scope(config.default_scope):
        model = build_section("model", config.model)
    load_weights(model, contents["state_dict"])
    return model.to(config.torch_device()).eval()


def is_foreign_checkpoint(path: StrPath) -> bool:
    """Whether the file is mmdetection3d's, Pointcept's or OpenPCDet's."""
    return is_mmdet3d_checkpoint(path) or openpcdet.is_openpcdet_checkpoint(path)


def restore_foreign_model(config: RunConfig, checkpoint: StrPath) -> tuple[Model, dict[str, Any]]:
    """The config's model, on the CPU, with the weights of such a file.

    With it come the contents that a checkpoint of ours would have.
    """
    is_pointcepts = pointcept.is_pointcept_checkpoint(checkpoint)
    is_openpcdets = openpcdet.is_openpcdet_checkpoint(checkpoint)
    if is_pointcepts:
        config = pointcept.config_for_pointcept(config, checkpoint)
    elif is_openpcdets:
        config = openpcdet.config_for_openpcdet(config)
    with default_scope(config.default_scope):
        model, dtype = build_section("model", config.model), "float32"
    if is_pointcepts:
        dtype = pointcept.load_pointcept_weights(model, checkpoint)
    elif is_openpcdets:
        openpcdet.load_openpcdet_weights(model, checkpoint)
    else:
        load_mmdet3d_weights(model, checkpoint)
    return model, {"config": config.source, "state_dict": model.state_dict(), "dtype": dtype}


def convert_checkpoint(config: RunConfig, checkpoint: StrPath, output: Path) -> Model:
    """Saves that model as a checkpoint of ours."""
    model, contents = restore_foreign_model(config, checkpoint)
    save_checkpoint(output, contents)
    return model


def _check_agreement(config: RunConfig, stored: dict[str, Any]) -> None:
    trained = tree.resolve(stored, stored)
    asked = {name for key in config.overridden for name in key.split(".")}
    for key, now, then in tree.differences(config.model, trained.get("model"), "model"):
        if bound := (_BOUND_TO_WEIGHTS - asked) & set(key.split(".")):
            raise ValueError(
                f"the checkpoint was trained with {key}={then}, but the config has {now}: use "
                f"the checkpoint's own config, by naming none, or override {bound.pop()}"
            )
    # Repeating the training's own overrides is harmless; any other would change nothing.
    needed = {name: config.source.get(name) for name in ("model", "val_dataset", "metric")}
    read = {*needed, "amp", "device", "workers", *_TEST_KEYS, *tree.references(needed)}
    for key in sorted(config.overridden):
        name = key.partition(".")[0]
        if name not in read and config.source.get(name) != stored.get(name):
            raise ValueError(f"{key} only affects training, so it would change nothing here")
