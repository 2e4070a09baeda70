# Point Transformer V3 on SemanticKITTI. Classes, data and augmentation are MinkUNet's.

_base_ = ["../minkunet/minkunet34_semantickitti.py"]

voxel_size = [0.05, 0.05, 0.05]
model = dict(
    backbone=dict(
        _delete_=True,
        type="PointTransformerV3",
        encoder_channels=[32, 64, 128, 256, 512],
        encoder_blocks=[2, 2, 2, 6, 2],
        decoder_channels=[256, 128, 64, 64],
        decoder_blocks=[2, 2, 2, 2],
        patch_size=1024,
        drop_path=0.3,
    )
)

# Attention turns unstable at the rates that suit convolutions.
optimizer = dict(lr=0.00005, betas=[0.9, 0.95], weight_decay=0.005, clip_norm=1)
schedule = dict(_delete_=True, type="OneCycle", peak=10, rise=0.1, end=0.01)
