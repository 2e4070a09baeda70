"""Loading mmdetection3d's checkpoints of SECOND, PointPillars, CenterPoint and MinkUNet."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mmsparse.checkpoints.class_order import reordered, their_tasks
from mmsparse.checkpoints.contents import entry, renamed, some_keys
from mmsparse.checkpoints.files import FORMAT
from mmsparse.checkpoints.foreign import has_foreign_key, load_foreign_checkpoint
from mmsparse.checkpoints.mmdet3d_meta import check_geometry, check_version
from mmsparse.compat.layouts import convert_weight, recorded_layout, weight_shape
from mmsparse.models import AnchorHead, CenterHead, LinearHead, Model
from mmsparse.nn.conv import Convolution
from mmsparse.utils.files import StrPath

_BACKBONE_KEY = re.compile(r"(module\.)?(pts_)?backbone\.")

# Our names of parameters, and theirs.
_RENAMED = [
    (r"^middle_encoder\.(linear|norm)\.", r"voxel_encoder.pfn_layers.0.\1."),
    (r"(shared_conv|task_heads\.\d+\.\w+\.0)\.0\.", r"\1.conv."),
    (r"(shared_conv|task_heads\.\d+\.\w+\.0)\.1\.", r"\1.bn."),
]
# The other way.
_THEIR_NAMES = [
    (r"^(module\.)?(pts_)?", ""),
    (r"^voxel_encoder\.pfn_layers\.0\.", "middle_encoder."),
    (r"(bbox_head\.(shared_conv|task_heads\.\d+\.\w+\.0))\.conv\.", r"\1.0."),
    (r"(bbox_head\.(shared_conv|task_heads\.\d+\.\w+\.0))\.bn\.", r"\1.1."),
]
_FIRST_OF_NECK = "neck.deblocks.0.0.weight"
# The classes of their stock configs, for a file that does not record its own.
_STOCK_CLASSES = [
    "pedestrian cyclist car",
    "car truck construction_vehicle bus trailer barrier motorcycle bicycle pedestrian traffic_cone",
    "car bicycle motorcycle truck other-vehicle person bicyclist motorcyclist road parking sidewalk"
    " other-ground building fence vegetation trunk terrain pole traffic-sign",
]
_SEMANTICKITTI_NAMES = {"bus": "other-vehicle", "trunck": "trunk", "terrian": "terrain"}


def is_mmdet3d_checkpoint(path: StrPath) -> bool:
    """Whether the file names its weights as mmdetection3d does, and is not a checkpoint of ours."""
    return has_foreign_key(path, _BACKBONE_KEY)


def load_mmdet3d_weights(model: Model, path: StrPath) -> None:
    """Gives `model` the file's weights, in the model's order of classes. No code in it is run.

    A key that is missing, left over or of the wrong shape is a ValueError, and changes nothing.
    So is a file from before mmdetection3d 1.0, or one that records other voxels, range or anchors.
    """
    path = Path(path).expanduser()
    contents = load_foreign_checkpoint(path)
    if entry(contents, "format") == FORMAT:
        raise ValueError(f"{path} is an mmsparse checkpoint already")
    stored = entry(contents, "state_dict")
    stored = contents if stored is None else stored
    if not isinstance(stored, dict) or not any(_BACKBONE_KEY.match(str(key)) for key in stored):
        raise ValueError(f"{path} is not an mmdetection3d checkpoint: it has no backbone's weights")
    meta = entry(contents, "meta")
    try:
        check_version(meta)
        labels = _their_labels(model.classes, meta)
        check_geometry(model, meta, labels)
        state = _convert(model, stored, labels)
    except ValueError as error:
        raise ValueError(f"{path} does not fit the config: {error}") from error
    model.load_state_dict(state)


def our_name(key: str) -> str:
    """Our name of one of their keys. One of ours stays as it is."""
    return renamed(key, _THEIR_NAMES)


def is_theirs(stored: dict[Any, Any], meta: Any) -> bool:
    """Whether a state_dict is mmdetection3d's, by the file's `meta`, its keys or spconv's mark."""
    keys = [str(key).removeprefix("module.") for key in stored]
    marks = (entry(getattr(stored, "_metadata", None), key) for key in _sparse_layers(stored))
    marked = any(isinstance(mark, dict) and recorded_layout(mark) == "spconv2" for mark in marks)
    return meta is not None or marked or any(our_name(key) != key for key in keys)


def recorded_classes(meta: Any) -> tuple[str, ...] | None:
    """The classes that a file's `meta` records, in our spelling, or None."""
    names = [str(name) for name in _stored_classes(meta) or ()]
    spelling = _SEMANTICKITTI_NAMES if "motorcyclist" in names else {}
    return tuple(spelling.get(name, name) for name in names) or None


def head_like_theirs(state: Mapping[str, Tensor], classes: Sequence[str]) -> nn.Module:
    """A module with a head of ours whose rows mean what those in `state` do, if there is one."""
    place: dict[str, Any] = {"point_range": [0, 0, 0, 1, 1, 1], "map_shape": [2, 2]}
    heads = nn.ModuleDict()
    if "decode_head.conv_seg.weight" in state:
        heads["decode_head"] = LinearHead(1, classes)
    if "bbox_head.conv_cls.weight" in state:
        anchors = {name: {"size": [1, 1, 1], "z": 0, "iou": [0.5, 0.5]} for name in classes}
        heads["bbox_head"] = AnchorHead(1, classes, **place, anchors=anchors)
    if (shared := state.get("bbox_head.shared_conv.0.weight")) is not None:
        tasks: list[Sequence[str]] = []
        start = 0
        while (bias := state.get(f"bbox_head.task_heads.{len(tasks)}.heatmap.1.bias")) is not None:
            tasks.append(classes[start : start + bias.numel()])
            start += bias.numel()
        if start == len(classes):
            moving = "bbox_head.task_heads.0.vel.1.bias" in state
            heads["bbox_head"] = CenterHead(
                1, classes, **place, tasks=tasks, channels=len(shared), velocity=moving
            )
    return heads


def in_our_layouts(
    module: nn.Module, state: dict[str, Tensor], prefix: str, foreign: dict[Any, Any] | None
) -> dict[str, Tensor]:
    """`state`, which has the keys of `module`, with the axes of its weights in our order.

    Args:
        prefix: The module's name in the file, with a dot.
        foreign: The file's whole state_dict, if `is_theirs`. Otherwise only shapes can tell.
    """
    layers = {f"{name}.weight".lstrip("."): one for name, one in module.named_modules()}
    sparse = {
        key: conv
        for key, conv in layers.items()
        if isinstance(conv, Convolution) and key in state and state[key].dim() == 5
    }
    # Widths may differ from the model's, so the layout shows in where the kernel's sizes stand.
    new, old = (
        sum(state[key].shape[axes] == conv.weight.shape[1:-1] for key, conv in sparse.items())
        for axes in (slice(1, -1), slice(-2))
    )
    layout = "spconv1" if old > new else "mmsparse" if foreign is None else "spconv2"
    state = state | {
        key: convert_weight(state[key], layout, "mmsparse", stride=conv.spec.stride)
        for key, conv in sparse.items()
    }
    first = _FIRST_OF_NECK.removeprefix(prefix)
    is_centerpoint = any("bbox_head.task_heads." in str(key) for key in foreign or ())
    if is_centerpoint and first in state and state[first].shape[2:] == (1, 1):
        state[first] = state[first].transpose(0, 1)
    return state


def _sparse_layers(stored: dict[Any, Any]) -> list[str]:
    keys = (key for key, value in dict.items(stored) if getattr(value, "ndim", 0) == 5)
    return [str(key).removesuffix(".weight") for key in keys]


def _stored_classes(meta: Any) -> Sequence[Any] | None:
    dataset = entry(meta, "dataset_meta")
    recorded = entry(dataset, "classes") or entry(dataset, "CLASSES") or entry(meta, "CLASSES")
    return recorded if isinstance(recorded, list | tuple) else None


def _their_labels(classes: Sequence[str], meta: Any) -> list[int]:
    """For each of `classes`, its label in the checkpoint."""
    ours, recorded = [name.casefold() for name in classes], _stored_classes(meta)
    if recorded is None:
        stock = (names.split() for names in _STOCK_CLASSES)
        recorded = next((names for names in stock if set(names) == set(ours)), ours)
    theirs = [str(name).casefold() for name in recorded]
    if "motorcyclist" in theirs:
        theirs = [name if name in ours else _SEMANTICKITTI_NAMES.get(name, name) for name in theirs]
    if sorted(theirs) != sorted(ours):
        raise ValueError(
            f"its classes are {', '.join(map(str, recorded))}, and the config's are "
            + ", ".join(classes)
        )
    return [theirs.index(name) for name in ours]


def _convert(model: Model, stored: dict[Any, Any], labels: list[int]) -> dict[str, Tensor]:
    wanted, head = model.state_dict(), getattr(model, "bbox_head", None)
    first = next(filter(None, (_BACKBONE_KEY.match(str(key)) for key in stored)))
    prefix = first[0].removesuffix("backbone.")
    bias, tasks = prefix + "bbox_head.task_heads.{}.heatmap.1.bias", []
    if isinstance(head, CenterHead):
        tasks = their_tasks(head, labels, lambda task: entry(stored, bias.format(task)))
    names = {key: prefix + _their_name(key, tasks) for key in wanted}
    if missing := [name for name in names.values() if not isinstance(entry(stored, name), Tensor)]:
        raise ValueError(f"it lacks {some_keys(missing)}")
    if spare := sorted(map(str, set(stored) - set(names.values()))):
        raise ValueError(f"the model has no place for {some_keys(spare)}")
    state = {key: stored[name] for key, name in names.items()}

    shapes = {key: tuple(tensor.shape) for key, tensor in wanted.items()}  # as they store them
    sparse = {f"{n}.weight": m for n, m in model.named_modules() if isinstance(m, Convolution)}
    layout = _sparse_layout(stored, {names[key]: shapes[key] for key in sparse})
    shapes |= {key: _sparse_shape(shapes[key], layout) for key in sparse}
    # Their CenterPoint has a plain 1x1 convolution where the others have a transposed one.
    plain = {_FIRST_OF_NECK} & wanted.keys() if tasks else set()
    shapes |= {key: tuple(wanted[key].transpose(0, 1).shape) for key in plain}
    for key, shape in shapes.items():
        if state[key].shape != shape:
            raise ValueError(f"{names[key]} is {tuple(state[key].shape)}, not {shape}")

    for key, conv in sparse.items():
        state[key] = convert_weight(state[key], layout, "mmsparse", stride=conv.spec.stride)
    state |= {key: state[key].transpose(0, 1) for key in plain}
    return reordered(state, head, labels)


def _their_name(key: str, tasks: list[int]) -> str:
    key = renamed(key, _RENAMED)
    return re.sub(r"(?<=task_heads\.)\d+", lambda found: str(tasks[int(found[0])]), key)


def _sparse_shape(ours: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return weight_shape(layout, ours[-1], ours[0], ours[1:-1], False)


def _sparse_layout(stored: Any, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The layout that most shapes fit. Only a tie is left to the metadata, which is easily lost."""
    new, old = (
        sum(stored[key].shape == _sparse_shape(shape, layout) for key, shape in shapes.items())
        for layout in ("spconv2", "spconv1")
    )
    if new != old:
        return "spconv2" if new > old else "spconv1"
    metadata = getattr(stored, "_metadata", None)
    entries = (entry(metadata, key.removesuffix(".weight")) for key in shapes)
    marked = any(isinstance(one, dict) and recorded_layout(one) for one in entries)
    return "spconv2" if marked else "spconv1"
