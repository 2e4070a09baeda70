"""Configs that train in a second or two."""

from project_files import ROOT

from mmsparse.engine import load_config

DEMO = ROOT / "configs/demo/second_simulated.py"
SECOND = ROOT / "configs/second/second_kitti.py"
MINKUNET = ROOT / "configs/minkunet/minkunet34_semantickitti.py"

SCENES = dict(type="SimulatedDataset", classes="${classes}", beams=16, azimuths=128, radius=12)
AUGMENT = [dict(type="RandomRotate"), dict(type="ShufflePoints")]
DETECTOR = {
    "point_range": [-12.8, -9.6, -2.2, 12.8, 9.6, 0.2],
    "voxel_size": [0.2, 0.2, 0.2],
    "train_dataset": dict(SCENES, split="train", length=5, pipeline=AUGMENT),
    "val_dataset": dict(SCENES, split="val", length=2),
    "epochs": 3,
    "val_interval": 10000,
    "device": "cpu",
}
NARROW = {
    "model.backbone": dict(type="BEVBackbone", channels=[16, 16], layers=[1, 1]),
    "model.neck": dict(type="BEVNeck", channels=[16, 16]),
}
SHALLOW = dict(type="SparseEncoder", channels=[16, 16], layers=[1, 1], final_channels=16)


def detector(**overrides):
    """Overrides are written with __ for dots."""
    return load_config(DEMO, DETECTOR | {k.replace("__", "."): v for k, v in overrides.items()})


def pointpillars(**overrides):
    encoder = dict(type="PillarEncoder", channels=16)
    settings = {"voxel_size": [0.8, 0.8, 2.4], "model.middle_encoder": encoder}
    return detector(**(NARROW | settings | overrides))


def centerpoint(head=(), **overrides):
    encoder = dict(
        type="SparseEncoder", channels=[16, 16], layers=[1, 1], final_channels=16, residual=True
    )
    head = dict(head, type="CenterHead", channels=8)
    return detector(
        **(NARROW | {"model.middle_encoder": encoder, "model.bbox_head": head} | overrides)
    )


def voxelnext(head=(), **overrides):
    encoder = dict(type="VoxelNeXtEncoder", channels=[16] * 3, layers=[1] * 3, joined=2)
    parts = {
        "model.middle_encoder": dict(encoder, final_channels=16),
        "model.backbone": None,
        "model.neck": None,
        "model.bbox_head": dict(head, type="SparseCenterHead", channels=16),
    }
    return detector(**(parts | overrides))


def transfusion(head=(), **overrides):
    sizes = dict(queries=20, channels=16, heads=2, mlp_channels=16, branch_channels=16, dropout=0)
    head = dict(sizes | dict(head), type="TransFusionHead")
    return pointpillars(**({"model.bbox_head": head} | overrides))


def two_stage(pooling, head=(), **overrides):
    sizes = dict(grid_size=3, channels=[32, 32], branch_channels=[16, 16], proposals=20)
    training = dict(train_candidates=200, train_proposals=40)
    head = sizes | training | dict(sampler=dict(type="ProposalSampler", count=16)) | dict(head)
    encoder = dict(type="SparseEncoder", channels=[16, 16], layers=[1, 1], final_channels=16)
    roi_head = dict(head, type="GridRoIHead", pooling=pooling)
    parts = {"model.middle_encoder": encoder, "model.roi_head": roi_head}
    return detector(**(NARROW | parts | overrides))


def voxel_rcnn(head=(), **overrides):
    pooling = dict(type="VoxelPooling", scales=[0, 1], radii=[0.5, 1.0], neighbours=8, channels=8)
    return two_stage(pooling, head, **overrides)


def pv_rcnn(head=(), scales=(0, 1), **overrides):
    balls = dict(radii=[0.8, 1.6], neighbours=[4, 8], channels=8)
    pooling = dict(type="KeypointPooling", keypoints=128, channels=16, score_channels=[16])
    pooling |= dict(point_balls=balls, grid_balls=balls, scale_balls=[balls] * len(scales))
    return two_stage(dict(pooling, scales=list(scales)), head, **overrides)


def segmentor(**overrides):
    stages = dict(encoder_channels=[16, 16], decoder_channels=[16, 16], stem_channels=16)
    base = {
        "classes": ["Ground", "Building", "Car"],
        "voxel_size": [0.3, 0.3, 0.3],
        "model.backbone": dict(
            stages, type="MinkUNet", encoder_blocks=[1, 1], decoder_blocks=[1, 1]
        ),
        "train_dataset": dict(DETECTOR["train_dataset"], task="segmentation"),
        "val_dataset": dict(DETECTOR["val_dataset"], task="segmentation"),
        "epochs": 3,
        "val_interval": 10000,
        "auto_scale_lr": None,
        "device": "cpu",
    }
    return load_config(MINKUNET, base | {k.replace("__", "."): v for k, v in overrides.items()})


def scaled_by(divisor):
    """The settings of a model that was trained on a user's folder."""
    return dict(train_dataset=dict(type="FolderDataset", fields=dict(intensity=divisor)))
