"""What an mmdetection3d checkpoint says of its training, which the weights' shapes cannot show."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmsparse.checkpoints.config_text import read_config
from mmsparse.checkpoints.contents import entry, find_values
from mmsparse.models import AnchorHead, Model
from mmsparse.utils.checks import check_sizes


def check_version(meta: Any) -> None:
    """Raises a ValueError if the checkpoint's `meta` is that of a release before 1.0."""
    version = entry(meta, "mmdet3d_version")
    # Up to 0.13, their own version was stored under mmdetection's name, and there was no other.
    earliest = version is None and entry(meta, "mmdet_version") is not None
    if earliest or str(version).startswith("0."):
        release = "0.13 or older" if earliest else version
        raise ValueError(
            f"it is from mmdetection3d {release}. Before 1.0, a box's length and width were swapped"
            " and its yaw turned the other way; use a checkpoint trained with 1.0 or later"
        )


def check_geometry(model: Model, meta: Any, labels: Sequence[int]) -> None:
    """Raises a ValueError if the stored config has other voxels, range or anchors than `model`.

    `labels` holds the checkpoint's label for each of the model's classes.
    """
    config, differences = _stored_config(meta), []
    for ours, theirs in (("voxel_size", "voxel_size"), ("point_range", "point_cloud_range")):
        differences.append(_difference(ours, _setting(config, theirs), getattr(model, ours, None)))
    head = getattr(model, "bbox_head", None)
    if isinstance(head, AnchorHead):
        generator = next(find_values(entry(config, "model"), "anchor_generator"), None)
        anchors = head.grid.host_boxes[: head.grid.per_cell].reshape(len(labels), -1, 7)[:, 0]
        for name, label, anchor in zip(model.classes, labels, anchors, strict=True):
            size, extent = (_row(entry(generator, key), label) for key in ("sizes", "ranges"))
            differences.append(_difference(f"anchors.{name}.size", size, anchor[3:6]))
            differences.append(_difference(f"anchors.{name}.z", _row(extent, 2), anchor[2]))
    if any(differences):
        raise ValueError(
            f"it was trained with {'; '.join(filter(None, differences))}. Give the config the"
            " values of the training, in its file or with --cfg-options"
        )


def recorded_voxel_size(meta: Any) -> list[float] | None:
    """The voxel size in the stored config, or None if that gives none that can be read."""
    try:
        return check_sizes("voxel_size", _setting(_stored_config(meta), "voxel_size"))
    except ValueError:
        return None


def _stored_config(meta: Any) -> Any:
    stored = entry(meta, "cfg") or entry(meta, "config")
    return read_config(stored) if isinstance(stored, str) else stored


def _setting(config: Any, key: str) -> Any:
    # A top-level value may be left over from a base config, so the model's own comes first.
    network = entry(config, "model")
    layers = list(find_values(network, "voxel_layer", "pts_voxel_layer"))
    return next(
        (value for place in (layers, network, config) for value in find_values(place, key)), None
    )


def _difference(name: str, stored: Any, ours: Any) -> str | None:
    if stored is None or ours is None:
        return None
    ours = np.asarray(ours, float).round(5)
    try:
        same = np.shape(stored) == ours.shape and np.allclose(np.asarray(stored, float), ours)
    except (TypeError, ValueError):
        same = False
    return None if same else f"{name}={stored}, and the config has {ours.tolist()}"


def _row(rows: Any, index: int) -> Any:
    """A single row serves every index."""
    if not isinstance(rows, list | tuple) or not rows:
        return None
    return rows[min(index, len(rows) - 1)]
