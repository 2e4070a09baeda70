# Point Transformer V3 on SemanticKITTI, with Pointcept's recipe for LiDAR scans.
# Classes and data are MinkUNet's.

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
        shuffle_orders=True,
    ),
    decode_head=dict(
        type="LinearHead", losses=[dict(type="CrossEntropyLoss"), dict(type="LovaszLoss")]
    ),
    # For `mmsparse test`, and `predict --vote`. Validation during training does not vote.
    test_augmentation=dict(scales=[0.9, 0.95, 1, 1.05, 1.1], flips=["neither", "xy"]),
)

_turn_half_of_the_scans = dict(
    type="RandomChoice",
    transforms=[
        dict(type="RandomRotate", angle_range=[-3.14159265, 3.14159265]),
        dict(type="RandomRotate", angle_range=[0, 0]),
    ],
)
_moves = [
    _turn_half_of_the_scans,
    dict(type="RandomScale", scale_range=[0.9, 1.1]),
    dict(type="RandomFlip", x=0.5, y=0.5),
]
train_dataset = dict(
    pipeline=[
        *_moves,
        dict(type="Mix3D", probability=0.8, transforms=_moves),
        dict(type="JitterPoints", std=0.005, limit=0.02),
        dict(type="ShufflePoints"),  # so a voxel takes any of its points
    ]
)

# Most samples hold two scans, so these are the steps of Pointcept's 50 epochs in batches of 12.
epochs = 25
batch_size = 1
auto_scale_lr = dict(base_batch_size=6)

optimizer = dict(lr=0.0002, betas=[0.95, 0.999], weight_decay=0.005, clip_norm=None)
schedule = dict(_delete_=True, type="OneCycle", peak=10, rise=0.04, end=0.01, peak_beta=0.85)
# The blocks learn at a tenth of the rate. At the whole rate, training stalls.
optim_wrapper = dict(
    paramwise_cfg=dict(
        custom_keys={"backbone.encoder": dict(lr_mult=0.1), "backbone.decoder": dict(lr_mult=0.1)}
    )
)
