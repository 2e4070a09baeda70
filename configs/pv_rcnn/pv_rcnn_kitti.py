# PV-RCNN on KITTI's three classes, with OpenPCDet's network and recipe at one GPU's batch size.

_base_ = "../second/second_kitti.py"

classes = ["Car", "Pedestrian", "Cyclist"]

model = dict(
    bbox_head=dict(
        anchors=dict(Pedestrian=dict(iou=[0.35, 0.5]), Cyclist=dict(iou=[0.35, 0.5])),
        own_class_only=True,
        per_sample_loss=True,
        assigner=dict(type="MaxIoUAssigner", claim_above=0),
        bbox_coder=dict(type="DeltaBoxCoder", direction_offset=0.78539),
    ),
    roi_head=dict(
        type="GridRoIHead",
        pooling=dict(type="KeypointPooling", keypoints=2048),
        candidates=1024,
        score_threshold=0.1,
    ),
)

train_dataset = dict(
    pipeline=[
        dict(
            type="PasteObjects",
            fill_to=dict(Car=20, Pedestrian=10, Cyclist=10),
            min_points=5,
            skip_difficult=True,
        ),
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
