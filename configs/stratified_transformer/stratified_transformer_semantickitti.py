# Stratified Transformer on SemanticKITTI. Classes, data and augmentation are MinkUNet's.

_base_ = ["../minkunet/minkunet34_semantickitti.py"]

voxel_size = [0.1, 0.1, 0.1]
model = dict(
    backbone=dict(
        _delete_=True,
        type="StratifiedTransformer",
        window_size=0.4,  # four voxels
        quant_size=0.025,
        channels=[48, 96, 192, 384],
        blocks=[2, 2, 6, 2],
        num_heads=[3, 6, 12, 24],
        drop_path=0.3,
    )
)

amp = False  # 16-bit linear layers cost the host more whenever the count of points is new
# Attention turns unstable at the rates that suit convolutions.
optimizer = dict(lr=0.0001, betas=[0.9, 0.95], weight_decay=0.01, clip_norm=1)
schedule = dict(_delete_=True, type="OneCycle", peak=10, rise=0.1, end=0.01)
