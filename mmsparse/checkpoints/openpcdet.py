"""Loading OpenPCDet's checkpoints of the detectors that we ship."""

import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from mmsparse.checkpoints.class_order import reordered, their_tasks
from mmsparse.checkpoints.contents import entry, some_keys, tensors_in
from mmsparse.checkpoints.foreign import has_foreign_key, load_foreign_checkpoint
from mmsparse.checkpoints.openpcdet_names import their_key
from mmsparse.checkpoints.openpcdet_rois import rearranged
from mmsparse.config import tree
from mmsparse.config.run_config import RunConfig, load_config, unread_keys
from mmsparse.models import CenterHead, TransFusionHead, VoxelDetector
from mmsparse.nn.conv import Convolution
from mmsparse.utils.files import StrPath

# For a part of each type, what it needs to predict as theirs does.
SETTINGS: dict[str, dict[str, Any]] = {
    "PillarEncoder": {"absolute_xyz": True},
    "KeypointPooling": {"any_height": True},
    "AnchorHead": {
        "centred": False,
        "bbox_coder": {"type": "DeltaBoxCoder", "direction_offset": 0.78539},
        "nms_across_classes": True,
        "candidates": 4096,
        "max_boxes": 500,
    },
}

_THEIR_KEY = re.compile(r"(module\.)?(vfe|backbone_3d|backbone_2d|dense_head)\.\w+\.")
_FIRST_OF_NECK = "neck.deblocks.0.0.weight"
_CLASS_ENCODING = "dense_head.class_encoding"
# Their files record no classes. These are the orders of their stock configs.
_STOCK_CLASSES = [
    "car pedestrian cyclist",
    "vehicle pedestrian cyclist",
    "car truck construction_vehicle bus trailer barrier motorcycle bicycle pedestrian traffic_cone",
]
# Where a sparse weight has its output and input axes, under each release of spconv.
_LAYOUTS = [(0, -1), (-1, -2), (-2, -1)]


def is_openpcdet_checkpoint(path: StrPath) -> bool:
    """Whether the file names its weights as OpenPCDet does, and is not a checkpoint of ours."""
    return has_foreign_key(path, _THEIR_KEY)


def config_for_openpcdet(config: RunConfig) -> RunConfig:
    """`config` with the `SETTINGS` of its parts, but for those that were overridden."""
    parts = {**config.model, "roi_head.pooling": tree.at(config.model, "roi_head.pooling")}
    wanted = {
        f"model.{name}.{key}": value
        for name, part in parts.items()
        if isinstance(part, Mapping)
        for key, value in SETTINGS.get(str(part.get("type")).rpartition(".")[2], {}).items()
        if part.get(key) != value
    }
    changes = {
        key: value
        for key, value in wanted.items()
        if not any(f"{given}.".startswith(f"{key}.") for given in config.overridden)
        and key not in unread_keys(config.model)
    }
    if changes:
        listed = ", ".join(f"{key}={value}" for key, value in changes.items())
        print_log(f"To predict as OpenPCDet does, the config gets {listed}", "current")
    return load_config(config.source, changes)


def load_openpcdet_weights(model: Any, path: StrPath) -> None:
    """Gives `model`, built with `SETTINGS`, the file's weights. No code in it is run.

    A key that is missing, left over or of the wrong shape is a ValueError, and changes nothing.
    """
    path = Path(path).expanduser()
    if not isinstance(model, VoxelDetector):
        kind = type(model).__name__
        raise ValueError(f"{path} is a detector of OpenPCDet's, and the config's model is a {kind}")
    contents = load_foreign_checkpoint(path)
    weights = tensors_in(entry(contents, "model_state") or contents, "module.")
    weights.pop("global_step", None)
    ours = [name.casefold() for name in model.classes]
    stock = (names.split() for names in _STOCK_CLASSES)
    theirs = next((names for names in stock if set(names) == set(ours)), ours)
    try:
        state = _convert(model, weights, [theirs.index(name) for name in ours])
    except ValueError as error:
        raise ValueError(f"{path} does not fit the config: {error}") from error
    model.load_state_dict(state)
    print_log(
        "OpenPCDet's files do not record how they were trained. This one is taken to have "
        f"point_range={model.point_range}, voxel_size={list(model.voxel_size)}, any anchors of "
        f"the config, and its classes in the order {', '.join(theirs)}",
        "current",
    )


def _convert(model: Any, weights: dict[str, Tensor], labels: list[int]) -> dict[str, Tensor]:
    wanted, head = model.state_dict(), model.bbox_head
    weights = rearranged(model.roi_head, weights)
    names = {key: their_key(model, key) for key in wanted}
    if isinstance(head, CenterHead):
        bias = "dense_head.heads_list.{}.hm.1.bias"
        tasks = their_tasks(head, labels, lambda task: weights.get(bias.format(task)))
        number = re.compile(r"(?<=heads_list\.)\d+")
        names = {k: number.sub(lambda n: str(tasks[int(n[0])]), v) for k, v in names.items()}
    if missing := [name for name in names.values() if name not in weights]:
        raise ValueError(f"it lacks {some_keys(missing)}")
    _fold_biases(model, weights, names)
    if spare := sorted(set(weights) - set(names.values())):
        raise ValueError(f"the model has no place for {some_keys(spare)}")

    state = {key: weights[name] for key, name in names.items()}
    state |= _sparse_weights(model, state)
    if (first := state.get(_FIRST_OF_NECK)) is not None and first.dim() == 4:
        # Some of their configs have a plain 1x1 convolution in place of the transposed one.
        square = first.shape[0] == first.shape[1]
        plain = first.shape[:2] == wanted[_FIRST_OF_NECK].shape[1::-1]
        if isinstance(head, TransFusionHead) if square else plain:
            state[_FIRST_OF_NECK] = first.transpose(0, 1)
    for key, tensor in wanted.items():
        if state[key].squeeze().shape != tensor.squeeze().shape:
            found = tuple(weights[names[key]].shape)
            raise ValueError(f"{names[key]} is {found}, and the model needs {tuple(tensor.shape)}")
        state[key] = state[key].reshape(tensor.shape)
        if re.match(r"bbox_head\.task_heads\.\d+\.rot\.1\.", key):  # theirs has the cosine first
            state[key] = state[key].flip(0)
    return reordered(state, head, labels)


def _fold_biases(model: Any, weights: dict[str, Tensor], names: Mapping[str, str]) -> None:
    """Takes the biases that our layers do without out of `weights`, and keeps their effect."""
    layers = [(name, one) for name, one in model.named_modules() if f"{name}.weight" in names]
    for (name, _), (following, norm) in pairwise(layers):
        if isinstance(norm, _BatchNorm) and f"{name}.bias" not in names:
            bias = names[f"{name}.weight"].removesuffix("weight") + "bias"
            mean = names[f"{following}.running_mean"]
            if bias in weights and weights[bias].shape == weights[mean].shape:
                weights[mean] = weights[mean] - weights.pop(bias)
    table, bias = f"{_CLASS_ENCODING}.weight", f"{_CLASS_ENCODING}.bias"
    if table in weights and bias in weights and weights[table].shape[:1] == weights[bias].shape:
        weights[table] = weights[table].flatten(1).T + weights.pop(bias)


def _sparse_weights(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `state` in our layout. Theirs is the one that most shapes fit."""
    layers = {
        f"{n}.weight": one for n, one in model.named_modules() if isinstance(one, Convolution)
    }
    layers = {key: conv for key, conv in layers.items() if state[key].dim() > 2}

    def fitting(layout: tuple[int, int]) -> int:
        moved = ((state[key].movedim(layout, (0, -1)), conv) for key, conv in layers.items())
        return sum(weight.shape == conv.weight.shape for weight, conv in moved)

    layout, converted = max(_LAYOUTS, key=fitting), {}
    for key, conv in layers.items():
        converted[key] = weight = state[key].movedim(layout, (0, -1))
        if weight[0].numel() == weight.shape[-1] and max(conv.spec.stride) == 1:
            # spconv reads the memory of a kernel with one offset as (in, out), whatever its shape.
            converted[key] = state[key].reshape(weight.shape[-1], -1).T
    return converted
