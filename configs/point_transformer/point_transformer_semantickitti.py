# Point Transformer on SemanticKITTI. Classes, data and augmentation are MinkUNet's.

_base_ = ["../minkunet/minkunet34_semantickitti.py"]

voxel_size = [0.1, 0.1, 0.1]
model = dict(
    backbone=dict(
        _delete_=True,
        type="PointTransformer",
        channels=[32, 64, 128, 256, 512],
        blocks=[1, 1, 1, 1, 1],
        neighbors=[8, 16, 16, 16, 16],
    )
)

amp = False  # 16-bit linear layers cost the host more whenever the count of points is new
optimizer = dict(lr=0.0005, weight_decay=0.01, clip_norm=10)
schedule = dict(_delete_=True, type="OneCycle", peak=10, rise=0.1, end=0.01)
