# A small SECOND on simulated streets, sized to train in minutes on two CPU cores.

classes = ["Car", "Pedestrian", "Cyclist"]
point_range = [-19.2, -9.6, -2.2, 19.2, 9.6, 0.2]
voxel_size = [0.1, 0.1, 0.2]
norm_momentum = 0.05

model = dict(
    type="VoxelDetector",
    classes="${classes}",
    point_range="${point_range}",
    voxel_size="${voxel_size}",
    middle_encoder=dict(
        type="SparseEncoder",
        channels=[16, 16, 32],
        layers=[1, 1, 2],
        final_channels=32,
        norm_momentum="${norm_momentum}",
    ),
    backbone=dict(
        type="BEVBackbone",
        channels=[32, 48],
        layers=[2, 3],
        strides=[1, 2],
        norm_momentum="${norm_momentum}",
    ),
    neck=dict(type="BEVNeck", channels=[32, 32], norm_momentum="${norm_momentum}"),
    bbox_head=dict(
        type="AnchorHead",
        anchors=dict(
            Car=dict(size=[3.9, 1.65, 1.55], z=-1.73, iou=[0.45, 0.6]),
            Pedestrian=dict(size=[0.8, 0.6, 1.73], z=-1.73, iou=[0.25, 0.4]),
            Cyclist=dict(size=[1.76, 0.6, 1.73], z=-1.73, iou=[0.25, 0.4]),
        ),
        centred=True,
        own_class_only=True,
        candidates=300,
    ),
)

# Scenes are cast on demand and none is seen twice, so there is nothing for augmentation to add.
_scenes = dict(
    type="SimulatedDataset",
    classes="${classes}",
    pipeline=[dict(type="FilterRange", point_range="${point_range}")],
)
train_dataset = dict(_scenes, split="train", length=2400)
val_dataset = dict(_scenes, split="val", length=100)
metric = dict(type="BoxAPMetric", classes="${classes}", iou_threshold=0.5)

epochs = 1
batch_size = 2
log_interval = 100
optimizer = dict(type="AdamW", lr=0.001, betas=[0.95, 0.99], weight_decay=0.01, clip_norm=10)
schedule = dict(type="OneCycle", peak=10, end=0.01, rise=0.2)
