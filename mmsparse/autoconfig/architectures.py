"""The models that `init` can write, each in a size for a CPU and one for a GPU."""

from dataclasses import dataclass
from typing import Any

DETECTORS = (
    "second",
    "pointpillars",
    "centerpoint",
    "voxelnext",
    "transfusion",
    "voxel_rcnn",
    "pv_rcnn",
)
SEGMENTORS = ("minkunet", "point_transformer_v3")
SIZES = ("small", "base")
WITH_VELOCITIES = ("centerpoint", "voxelnext", "transfusion")

FAVOUR_RARE = 0.25

Section = dict[str, Any]

_NORM = {"norm_momentum": 0.05}
_MOST_QUERIES = 1024


@dataclass(frozen=True)
class Choice:
    """What `--model` and `--size` ask for. Without a `name`, the data decides."""

    name: str | None = None
    size: str = "small"

    def by_size(self, small: Any, base: Any) -> Any:
        return small if self.size == "small" else base

    @property
    def cell(self) -> int:
        """Voxels along a cell of a detector's map."""
        return 2 if self.name == "pointpillars" else self.by_size(4, 8)

    @property
    def rate(self) -> float:
        """Attention turns unstable at the rates that suit convolutions, and sooner if wide."""
        if self.name == "transfusion":
            return self.by_size(0.0002, 0.00005)
        return 0.0002 if self.name == "point_transformer_v3" else 0.0008


def detector_parts(choice: Choice, cell: float, max_boxes: int, moving: bool) -> Section:
    """The parts of a `VoxelDetector` whose map has cells `cell` wide."""
    limits = {"candidates": 10 * max_boxes, "max_boxes": max_boxes}
    centres = {"channels": choice.by_size(32, 64), "velocity": moving, **limits}
    anchors = dict(type="AnchorHead", anchors={}, centred=True, own_class_only=True)
    # Scores go by overlap here, not by a near centre, so boxes weigh more than they were published.
    match choice.name:
        case "voxelnext":
            head = dict(centres, channels=choice.by_size(32, 128), loss_weights=[1.0, 2.0, 0.05])
            head = {"type": "SparseCenterHead", "kernel_size": 3, **head}
            return {"middle_encoder": _voxelnext_encoder(choice), "bbox_head": head}
        case "transfusion":
            small = dict(channels=32, heads=2, mlp_channels=64, branch_channels=32)
            head = dict(type="TransFusionHead", **choice.by_size(small, {}), velocity=moving)
            weights = [1.0, 1.0, choice.by_size(2.0, 0.5), 0.05]
            head |= dict(queries=query_count(max_boxes), loss_weights=weights)
            return _dense_parts(choice) | {"bbox_head": head | {"score_threshold": 0.02}}
        case "centerpoint":
            return _dense_parts(choice) | {"bbox_head": {"type": "CenterHead", **centres}}
        case "voxel_rcnn" | "pv_rcnn":
            stage = _second_stage(choice, cell) | limits | {"proposals": max_boxes}
            return _dense_parts(choice) | {"bbox_head": anchors, "roi_head": stage}
    return _dense_parts(choice) | {"bbox_head": anchors | limits}


def query_count(max_boxes: int) -> int:
    return min(max_boxes, _MOST_QUERIES)


def _dense_parts(choice: Choice) -> Section:
    if choice.name == "pointpillars":
        encoder = dict(type="PillarEncoder", channels=choice.by_size(32, 64))
        backbone = choice.by_size(
            dict(channels=[32, 64], layers=[2, 3], strides=[2, 2]),
            dict(channels=[64, 128, 256], layers=[4, 6, 6], strides=[2, 2, 2]),
        )
        neck = choice.by_size([32, 32], [128, 128, 128])
    else:
        encoder = dict(type="SparseEncoder") | choice.by_size(
            dict(channels=[16, 32, 32], layers=[1, 2, 2], final_channels=16),
            dict(channels=[16, 32, 64, 64], layers=[1, 3, 3, 3], final_channels=128),
        )
        backbone = choice.by_size(
            dict(channels=[32, 64], layers=[2, 3], strides=[1, 2]),
            dict(channels=[128, 256], layers=[6, 6], strides=[1, 2]),
        )
        neck = choice.by_size([32, 32], [256, 256])
    return ({"max_points": 32} if choice.name == "pointpillars" else {}) | {
        "middle_encoder": encoder | _NORM,
        "backbone": dict(type="BEVBackbone", **backbone, **_NORM),
        "neck": dict(type="BEVNeck", channels=neck, **_NORM),
    }


def _voxelnext_encoder(choice: Choice) -> Section:
    stages = choice.by_size(
        dict(channels=[16, 32, 32, 32, 32], layers=[1] * 5, final_channels=32),
        dict(channels=[16, 32, 64, 128, 128, 128], layers=[2] * 6, final_channels=128),
    )
    return dict(type="VoxelNeXtEncoder", **stages, joined=3, **_NORM)


def _second_stage(choice: Choice, cell: float) -> Section:
    """The published radii, for cells of 0.4, are scaled with the cell."""

    def radii(*cells: float) -> list[float]:
        return [float(f"{count * cell:.4g}") for count in cells]

    def balls(near: float, far: float, neighbours: int, channels: int) -> Section:
        width = choice.by_size(16, channels)
        return dict(radii=radii(near, far), neighbours=[16, neighbours], channels=width)

    if choice.name == "voxel_rcnn":
        scales, reach = choice.by_size(([1, 2], (2, 4)), ([1, 2, 3], (1, 2, 4)))
        pooling = dict(type="VoxelPooling", scales=scales, radii=radii(*reach))
        pooling["channels"] = choice.by_size(16, 32)
    else:
        by_scale = [balls(1, 2, 16, 16), balls(2, 3, 32, 32), balls(3, 6, 32, 64)]
        by_scale += choice.by_size([], [balls(6, 12, 32, 64)])
        pooling = dict(type="KeypointPooling", point_balls=balls(1, 2, 16, 16))
        pooling |= dict(scales=list(range(len(by_scale))), scale_balls=by_scale)
        pooling |= dict(grid_balls=balls(2, 4, 16, 64))
        pooling |= choice.by_size(dict(keypoints=1024, channels=32, score_channels=[32]), {})
    small = dict(grid_size=4, channels=[64, 64], branch_channels=[64, 64], train_candidates=2000)
    return dict(type="GridRoIHead", pooling=pooling, **choice.by_size(small, {}))


def segmentor_parts(choice: Choice, neighbours: int) -> Section:
    """The parts of a `VoxelSegmentor`, whose point branch reads so many `neighbours`."""
    losses = [dict(type="CrossEntropyLoss", favour_rare=FAVOUR_RARE), dict(type="LovaszLoss")]
    head = {"decode_head": dict(type="LinearHead", losses=losses)}
    if choice.name == "point_transformer_v3":
        small = dict(encoder_channels=[16, 32, 64], encoder_blocks=[1, 1, 1])
        small |= dict(decoder_channels=[32, 32], decoder_blocks=[1, 1])
        sizes = choice.by_size(dict(small, patch_size=128, drop_path=0.0), {})
        return {"backbone": dict(type="PointTransformerV3", **sizes), **head}
    width = choice.by_size(16, 32)
    backbone = dict(
        type="MinkUNet",
        stem_channels=width,
        encoder_channels=choice.by_size([16, 32, 48, 64], [32, 64, 128, 256]),
        encoder_blocks=choice.by_size([1, 1, 1, 1], [2, 3, 4, 6]),
        decoder_channels=choice.by_size([48, 32, 32, 16], [256, 128, 96, 96]),
        decoder_blocks=choice.by_size([1, 1, 1, 1], [2, 2, 2, 2]),
        norm_momentum=0.03,
    )
    branch = dict(type="PointBranch", channels=width, out_channels=2 * width, neighbours=neighbours)
    return {"aligned": True, "point_branch": branch, "backbone": backbone, **head}
