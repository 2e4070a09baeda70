# VoxelNeXt on nuScenes, with OpenPCDet's recipe at one GPU's batch size. Nothing in it is dense.

_base_ = "../centerpoint/centerpoint_nuscenes.py"

point_range = [-54, -54, -5, 54, 54, 3]
voxel_size = [0.075, 0.075, 0.2]

model = dict(
    max_voxels=120000,  # in training
    middle_encoder=dict(
        _delete_=True,
        type="VoxelNeXtEncoder",
        channels=[16, 32, 64, 128, 128, 128],
        layers=[2, 2, 2, 2, 2, 2],
        joined=3,
        norm_momentum="${norm_momentum}",
    ),
    backbone=None,
    neck=None,
    bbox_head=dict(type="SparseCenterHead", loss_weights=[1.0, 0.25, 0.25], yaw_weight=0.2),
)

train_dataset = dict(
    pipeline=[
        dict(type="PasteObjects", fill_to=dict.fromkeys(_base_.classes, 2), min_points=5),
        dict(type="RandomFlip", y=0.5, x=0.5),
        dict(type="RandomRotate", angle_range=[-0.78539816, 0.78539816]),
        dict(type="RandomScale", scale_range=[0.9, 1.1]),
        dict(type="RandomShift", translation_std=[0.5, 0.5, 0.5]),
        dict(type="FilterRange", point_range="${point_range}"),
        dict(type="ShufflePoints"),
    ],
)

optimizer = dict(betas=[0.95, 0.99], clip_norm=10)
schedule = dict(peak_beta=0.85)
