# TransFusion-L on KITTI's three classes: CenterPoint's network and data, with a head of queries.

_base_ = "../centerpoint/centerpoint_kitti.py"

model = dict(
    bbox_head=dict(
        _delete_=True,
        type="TransFusionHead",
        queries=100,
        # KITTI asks for an IoU of 0.7, not a near centre, so boxes weigh more than on nuScenes.
        loss_weights=[1.0, 1.0, 0.5, 0.0],
        score_threshold=0.02,  # a score is the product of two
    ),
)

# With CenterPoint's rate and weight of boxes, the gradients grow until they overflow.
optimizer = dict(lr=0.00005)
