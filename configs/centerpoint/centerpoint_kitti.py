# CenterPoint on KITTI's three classes: SECOND's network, data and recipe, with a centre head.

_base_ = "../second/second_kitti.py"

model = dict(
    bbox_head=dict(
        _delete_=True,
        type="CenterHead",
        # KITTI asks for an IoU of 0.7, not a near centre, so boxes weigh more than on nuScenes.
        loss_weights=[1.0, 2.0, 0.0],
        candidates=500,
        score_threshold=0.1,
        nms_iou=0.1,
        max_boxes=50,
    ),
)

optimizer = dict(lr=0.0003)
