# A small SECOND for KITTI's cars, sized to train on one CPU core.

_base_ = "second_kitti.py"

classes = ["Car"]
point_range = [0, -32, -3, 70.4, 32, 1]
voxel_size = [0.2, 0.2, 0.2]
norm_momentum = 0.03

model = dict(
    middle_encoder=dict(channels=[16, 32, 48], layers=[1, 2, 2], final_channels=48),
    backbone=dict(channels=[48], layers=[4], strides=[1]),
    neck=None,
    bbox_head=dict(anchors=dict(Car=dict(iou=[0.35, 0.5])), centred=True),
)

train_dataset = dict(
    pipeline=[
        dict(type="PasteObjects", fill_to=dict(Car=20), min_points=5),
        dict(type="JitterObjects", translation_std=[1.5, 1.5, 0.15], angle_range=[-0.4, 0.4]),
        dict(type="RandomFlip", y=0.5),
        dict(type="RandomRotate", angle_range=[-0.6, 0.6]),
        dict(type="RandomScale", scale_range=[0.9, 1.1]),
        dict(type="FilterRange", point_range="${point_range}"),
        dict(type="ShufflePoints"),
    ],
)

epochs = 200
batch_size = 2
val_interval = 10000
optimizer = dict(lr=0.0005, weight_decay=0.05)
schedule = dict(end=0.01, rise=0.2)
