"""OpenPCDet's name for each tensor of our detectors' parts."""

import re
from collections.abc import Callable
from typing import Any

from mmsparse import models
from mmsparse.checkpoints.contents import renamed
from mmsparse.checkpoints.openpcdet_rois import their_roi_key

_BRANCHES = {"reg": "center", "height": "center_z", "heatmap": "hm"}


def their_key(model: Any, key: str) -> str:
    """Their name for a `key` of the model's state_dict. Tasks keep our numbers."""
    name, _, inner = key.partition(".")
    part = getattr(model, name)
    for kind in type(part).__mro__:
        if kind in NAMES:
            return NAMES[kind](part, inner)
    raise ValueError(f"OpenPCDet has nothing like its {name}, a {type(part).__name__}")


def _sparse_encoder(encoder: Any, key: str) -> str:
    found = re.match(r"encoder_layers\.encoder_layer(\d+)\.(\d+)\.(.*)", key)
    if found is None:
        return f"backbone_3d.{key}"
    stage, block, rest = int(found[1]), int(found[2]), found[3]
    # Their stages begin with the halving. Our residual ones end with the next stage's.
    if rest.startswith(("conv", "bn")):
        block += stage > 1
    elif hasattr(encoder.encoder_layers[stage - 1][0], "conv1"):
        stage, block = stage + 1, 0
    return f"backbone_3d.conv{stage}.{block}.{rest}"


def _voxelnext_encoder(encoder: Any, key: str) -> str:
    return "backbone_3d." + re.sub(r"^stages\.(\d+)", lambda stage: f"conv{int(stage[1]) + 1}", key)


def _bev_backbone(backbone: Any, key: str) -> str:
    _, stage, layer, rest = key.split(".")
    return f"backbone_2d.blocks.{stage}.{int(layer) + 1}.{rest}"  # a padding layer comes first


def _center_head(head: Any, key: str) -> str:
    if key.startswith("shared_conv."):
        return f"{'backbone_3d' if head.takes == 'sparse' else 'dense_head'}.{key}"
    _, task, branch, rest = key.split(".", 3)
    return f"dense_head.heads_list.{task}.{_BRANCHES.get(branch, branch)}.{rest}"


_TRANSFUSION = [
    (r"^heatmap\.0\.0\.", "heatmap_head.0.conv."),
    (r"^heatmap\.0\.1\.", "heatmap_head.0.bn."),
    (r"^heatmap\.", "heatmap_head."),
    (r"^class_encoding$", "class_encoding.weight"),
    (r"\.query_position\.", ".self_posembed.position_embedding_head."),
    (r"\.cell_position\.", ".cross_posembed.position_embedding_head."),
    (r"\.self_attention\.", ".self_attn."),
    (r"\.cross_attention\.", ".multihead_attn."),
    (r"\.qkv\.", ".in_proj_"),
    (r"\.output\.", ".out_proj."),
    (r"^branches\.(\w+)\.([01])\.", r"prediction_head.\1.0.\2."),
    (r"^branches\.(\w+)\.3\.", r"prediction_head.\1.1."),
    (r"\.reg\.", ".center."),
    (r"\.score\.", ".heatmap."),
]

# For each kind of part: from the part and a key within it, to their whole key.
NAMES: dict[type, Callable[[Any, str], str]] = {
    models.SparseEncoder: _sparse_encoder,
    models.VoxelNeXtEncoder: _voxelnext_encoder,
    models.PillarEncoder: lambda _, key: f"vfe.pfn_layers.0.{key}",
    models.BEVBackbone: _bev_backbone,
    models.BEVNeck: lambda _, key: f"backbone_2d.{key}",
    models.AnchorHead: lambda _, key: f"dense_head.{key.replace('conv_reg', 'conv_box')}",
    models.CenterHead: _center_head,
    models.GridRoIHead: their_roi_key,
    models.TransFusionHead: lambda _, key: f"dense_head.{renamed(key, _TRANSFUSION)}",
}
