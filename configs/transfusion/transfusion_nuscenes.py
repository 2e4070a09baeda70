# TransFusion-L on nuScenes: CenterPoint's network with a head of queries, and OpenPCDet's recipe.

_base_ = "../centerpoint/centerpoint_nuscenes.py"

point_range = [-54, -54, -5, 54, 54, 3]
voxel_size = [0.075, 0.075, 0.2]

model = dict(
    max_voxels=120000,  # in training
    bbox_head=dict(
        _delete_=True,
        type="TransFusionHead",
        queries=200,
        crowded=["pedestrian", "traffic_cone"],
        velocity=True,
        score_threshold=0.0,  # as published; raise it to look at the boxes
    ),
)

train_dataset = dict(
    pipeline=[
        dict(_base_.train_dataset.pipeline[0], skip_last_epochs=5),  # PasteObjects
        dict(type="RandomFlip", y=0.5, x=0.5),
        dict(type="RandomRotate", angle_range=[-0.78539816, 0.78539816]),
        dict(type="RandomScale", scale_range=[0.9, 1.1]),
        dict(type="RandomShift", translation_std=[0.5, 0.5, 0.5]),
        dict(type="FilterRange", point_range="${point_range}"),
        dict(type="ShufflePoints"),
    ],
)

schedule = dict(peak_beta=0.805)
