"""OpenPCDet's names and layouts for the second stages of Voxel R-CNN and PV-RCNN."""

import re
from typing import Any

from torch import Tensor

from mmsparse.models import KeypointPooling, VoxelPooling

_FIRST_OF_BALL = re.compile(r"(pfe|roi_head)\..*\.mlps\.\d+\.0\.weight")
_FIRST_ON_GRID = "roi_head.shared_fc_layer.0.weight"
_OF_SCALE = {
    "before.linear": "mlps_in.0.0",
    "before.norm": "mlps_in.0.1",
    "position": "mlps_pos.0.0",
    "position_norm": "mlps_pos.0.1",
    "after.linear": "mlps_out.0.0",
    "after.norm": "mlps_out.0.1",
}
_OF_BALL = {"feature": "0", "position": "0.xyz", "norm": "1", "second": "3", "second_norm": "4"}


def their_roi_key(head: Any, key: str) -> str:
    """Their name for a `key` of a `GridRoIHead`, in the weights that `rearranged` gives."""
    if not isinstance(head.pooling, VoxelPooling | KeypointPooling):
        raise ValueError(f"OpenPCDet has nothing like its pooling, a {type(head.pooling).__name__}")
    layer, _, tensor = key.rpartition(".")
    match layer.split("."):
        case ["pooling", "levels", level, *rest]:
            name = f"roi_head.roi_grid_pool_layers.{level}.{_OF_SCALE['.'.join(rest)]}"
        case ["pooling", "sources", source, "balls", ball, last]:
            balls = "SA_rawpoints" if source == "0" else f"SA_layers.{int(source) - 1}"
            name = f"pfe.{balls}.mlps.{ball}.{_OF_BALL[last]}"
        case ["pooling", "to_grid", "balls", ball, last]:
            name = f"roi_head.roi_grid_pool_layer.mlps.{ball}.{_OF_BALL[last]}"
        case ["pooling", "fusion", last]:
            name = f"pfe.vsa_point_feature_fusion.{int(last == 'norm')}"
        case ["pooling", "score", *rest]:
            name = f"point_head.cls_layers.{_place(head.pooling.score, rest, dropouts=0)}"
        case ["shared", *rest]:
            name = f"roi_head.shared_fc_layer.{_place(head.shared, rest)}"
        case [branch, *rest]:
            stack, kind = getattr(head, branch), "cls" if branch == "score" else "reg"
            if isinstance(head.pooling, KeypointPooling):
                name = f"roi_head.{kind}_layers.{_place(stack, rest, dropouts=1)}"
            elif rest == ["output"]:
                name = f"roi_head.{kind}_pred_layer"
            else:
                name = f"roi_head.{kind}_fc_layers.{_place(stack, rest)}"
    return f"{name}.{tensor}"


def _place(stack: Any, layer: list[str], dropouts: int | None = None) -> int:
    """The index in their Sequential, where a dropout follows so many first ReLUs, or all."""
    depth = len(stack.layers) if layer == ["output"] else int(layer[1])
    return 3 * depth + (depth if dropouts is None else min(depth, dropouts)) + (layer[-1] == "norm")


def rearranged(head: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights`, with PV-RCNN's layers split and ordered as those of the `GridRoIHead` are."""
    if not isinstance(getattr(head, "pooling", None), KeypointPooling):
        return weights
    weights = dict(weights)
    for key, weight in list(weights.items()):
        if _FIRST_OF_BALL.fullmatch(key) and weight.dim() == 4:  # it reads the offset first
            weights[key.replace(".weight", ".xyz.weight")] = weight[:, :3]
            weights[key] = weight[:, 3:]
            if weight.shape[1] == 3:
                del weights[key]
    points, first = len(head.unit_grid), weights.get(_FIRST_ON_GRID)
    if first is not None and first.shape[1:2] == (head.pooling.out_channels * points,):
        # Their grid is flattened channel by channel, and ours point by point.
        weights[_FIRST_ON_GRID] = first.unflatten(1, (-1, points)).transpose(1, 2).flatten(1)
    return weights
