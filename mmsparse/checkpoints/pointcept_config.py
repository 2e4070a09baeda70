"""What the config that Pointcept saves with a run says, and the weights' shapes cannot show."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmsparse.checkpoints.config_text import MAX_CONFIG_LENGTH, read_config
from mmsparse.checkpoints.contents import find_values
from mmsparse.config import tree

# Pointcept's defaults, for the keys that a config leaves out.
_DEFAULTS = {
    "order": ["z", "z-trans"],
    "enc_channels": [32, 64, 128, 256, 512],
    "enc_num_head": [2, 4, 8, 16, 32],
    "enc_patch_size": [48],
    "dec_channels": [64, 64, 128, 256],
    "dec_num_head": [4, 4, 8, 16],
    "dec_patch_size": [48],
}
_ONLY_VALUES = {"type": "PT-v3m1", "pre_norm": True, "qk_scale": None}
_NO_CHANGE_OF_VALUES = {"Copy", "GridSample", "ToTensor", "Collect"}


class TheirConfig(NamedTuple):
    path: Path
    values: dict[str, Any]


def find(checkpoint: Path) -> TheirConfig | None:
    """Their config.py in the checkpoint's folder or the one above. It is parsed, and never run."""
    for folder in checkpoint.absolute().parents[:2]:
        path = folder / "config.py"
        with suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            values = read_config(file.read(MAX_CONFIG_LENGTH + 1))
            if tree.at(values, "model.backbone.type") and tree.at(values, "data.train"):
                return TheirConfig(path, values)
    return None


def check(model: Any, theirs: TheirConfig) -> None:
    """Raises a ValueError if `theirs` describes another model than the segmentor `model`."""
    given = _DEFAULTS | tree.at(theirs.values, "model.backbone")
    for key, only in _ONLY_VALUES.items():
        if given.get(key, only) != only:
            raise ValueError(f"{theirs.path} has {key}={given[key]}, and we have only {only}")
    try:
        widths = zip(
            [*given["enc_channels"], *given["dec_channels"]],
            [*given["enc_num_head"], *given["dec_num_head"]],
            strict=True,
        )
        at_each_level = {
            "stride": set(given.get("stride", [2])),
            "head_channels": {channels // heads for channels, heads in widths},
            "patch_size": {*given["enc_patch_size"], *given["dec_patch_size"]},
        }
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"the backbone in {theirs.path} cannot be read ({error})") from error
    for key, found in at_each_level.items():
        if len(found) != 1 or (key == "stride" and found != {2}):
            raise ValueError(
                f"{theirs.path} has the {key} {', '.join(sorted(map(str, found)))}, and we have "
                f"{'2' if key == 'stride' else 'one'} for all levels"
            )

    trained = {
        "model.backbone.head_channels": at_each_level["head_channels"].pop(),
        "model.backbone.patch_size": at_each_level["patch_size"].pop(),
        "model.backbone.orders": _as_list(given["order"]),
    }
    if (size := _in_training(theirs, "grid_size")) is not None:
        trained["model.voxel_size"] = [size] * 3
    ours = _hidden_settings(model)
    if differences := [f"{k}={v}, not {ours[k]}" for k, v in trained.items() if v != ours[k]]:
        raise ValueError(
            f"by {theirs.path}, it was trained with {'; '.join(differences)}. Give the config the"
            " values of the training, in its file or with --cfg-options"
        )
    if "coord" in _inputs(theirs)[1:]:
        raise ValueError(f"{theirs.path} has coord after other feat_keys, and ours come first")


def their_labels(classes: Sequence[str], theirs: TheirConfig) -> list[int]:
    """For each of `classes`, its label in the checkpoint."""
    recorded = tree.at(theirs.values, "data.names")
    if not isinstance(recorded, list):
        return list(range(len(classes)))
    ours, names = ([str(name).casefold() for name in side] for side in (classes, recorded))
    if sorted(names) != sorted(ours):
        raise ValueError(
            f"its classes are {', '.join(map(str, recorded))}, and the config's are "
            + ", ".join(classes)
        )
    return [names.index(name) for name in ours]


def reads_xyz(theirs: TheirConfig) -> bool | None:
    """Whether the network's inputs start with x, y and z. None if the config does not say."""
    return "coord" in inputs if (inputs := _inputs(theirs)) else None


def summary(model: Any, theirs: TheirConfig | None) -> str:
    """For the log: what was checked, and what the user must see to."""
    if theirs is None:
        taken = ", ".join(f"{key}={value}" for key, value in _hidden_settings(model).items())
        return (
            "No config.py of Pointcept's lies in the checkpoint's folder or the one above. So the"
            f" order of the classes and of the inputs is taken from your config, as are {taken}"
        )
    steps = map(str, find_values(tree.at(theirs.values, "data.val.transform"), "type"))
    changes = ", ".join(dict.fromkeys(step for step in steps if step not in _NO_CHANGE_OF_VALUES))
    return (
        f"The model agrees with {theirs.path}. Its inputs are {', '.join(_inputs(theirs))}, in the"
        f" units of Pointcept's {tree.at(theirs.values, 'data.train.type') or 'data'}"
        + (f" and after {changes}, which mmsparse does not apply" if changes else "")
    )


def _hidden_settings(model: Any) -> dict[str, Any]:
    return {
        "model.backbone.head_channels": model.backbone.head_channels,
        "model.backbone.patch_size": model.backbone.patch_size,
        "model.backbone.orders": list(model.backbone.orders),
        "model.voxel_size": list(model.voxel_size),
    }


def _in_training(theirs: TheirConfig, key: str) -> Any:
    return next(find_values(tree.at(theirs.values, "data.train"), key), None)


def _inputs(theirs: TheirConfig) -> list[str]:
    return [str(key) for key in _as_list(_in_training(theirs, "feat_keys") or [])]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
