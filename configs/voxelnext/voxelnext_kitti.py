# VoxelNeXt on KITTI's three classes, with CenterPoint's data and recipe. Nothing in it is dense.

_base_ = "../centerpoint/centerpoint_kitti.py"

model = dict(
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
    bbox_head=dict(type="SparseCenterHead", kernel_size=3),
)
