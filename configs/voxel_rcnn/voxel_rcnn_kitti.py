# Voxel R-CNN on KITTI's cars, with OpenPCDet's network and recipe at one GPU's batch size.

_base_ = "../second/second_kitti.py"

classes = ["Car"]

model = dict(
    backbone=dict(channels=[64, 128]),
    neck=dict(channels=[128, 128]),
    bbox_head=dict(
        anchors=dict(_delete_=True, Car=dict(size=[3.9, 1.6, 1.56], z=-1.78, iou=[0.45, 0.6])),
        own_class_only=True,
        per_sample_loss=True,
        assigner=dict(type="MaxIoUAssigner", claim_above=0),
        bbox_coder=dict(type="DeltaBoxCoder", direction_offset=0.78539),
    ),
    roi_head=dict(
        type="GridRoIHead",
        pooling=dict(type="VoxelPooling", scales=[1, 2, 3], radii=[0.4, 0.8, 1.6]),
        candidates=2048,
        score_threshold=0.3,
    ),
)

train_dataset = dict(
    pipeline=[
        dict(type="PasteObjects", fill_to=dict(Car=20), min_points=5, skip_difficult=True),
        dict(type="RandomFlip", y=0.5),
        dict(type="RandomRotate", angle_range=[-0.78539816, 0.78539816]),
        dict(type="RandomScale", scale_range=[0.95, 1.05]),
        dict(type="FilterRange", point_range="${point_range}"),
        dict(type="ShufflePoints"),
    ],
)

batch_size = 4
optimizer = dict(lr=0.001)
auto_scale_lr = dict(base_batch_size=16)  # the rate is for this batch, and follows yours
schedule = dict(peak_beta=0.85)
