# PAConv on SemanticKITTI. Classes, data and augmentation are MinkUNet's.

_base_ = ["../minkunet/minkunet34_semantickitti.py"]

voxel_size = [0.1, 0.1, 0.1]
model = dict(
    backbone=dict(
        _delete_=True,
        type="PAConvNet",
        encoder_channels=[[32, 32, 64], [64, 64, 128], [128, 128, 256], [256, 256, 512]],
        decoder_channels=[[256, 256], [256, 256], [256, 128], [128, 128, 128]],
        neighbors=16,
        score_position=None,  # tens of metres would drown the offsets
        dropout=0.5,
        similarity_weight=10,
    )
)

amp = False  # 16-bit linear layers cost the host more whenever the count of points is new
optimizer = dict(lr=0.0005, weight_decay=0.01, clip_norm=10)
schedule = dict(_delete_=True, type="OneCycle", peak=10, rise=0.1, end=0.01)
