"""PointPillars and CenterPoint in sizes that train in a second or two."""

from toy_configs import detector

NARROW = {
    "model.backbone": dict(type="BEVBackbone", channels=[16, 16], layers=[1, 1]),
    "model.neck": dict(type="BEVNeck", channels=[16, 16]),
}


def pointpillars(**overrides):
    encoder = dict(type="PillarEncoder", channels=16)
    settings = {"voxel_size": [0.8, 0.8, 2.4], "model.middle_encoder": encoder}
    return detector(**(NARROW | settings | overrides))


def centerpoint(head=(), **overrides):
    encoder = dict(
        type="SparseEncoder", channels=[16, 16], layers=[1, 1], final_channels=16, residual=True
    )
    head = dict(head, type="CenterHead", channels=8)
    return detector(
        **(NARROW | {"model.middle_encoder": encoder, "model.bbox_head": head} | overrides)
    )
