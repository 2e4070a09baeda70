"""mmdetection3d's models, from its own configs, predict and train."""

from pathlib import Path

import mmdet3d.models
import torch
from common import main, predict, scan, seed_weights, train
from mmdet3d.registry import MODELS
from mmdet3d.structures import Det3DDataSample, LiDARInstance3DBoxes, PointData
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData

MIXED = "8xb2-laser-polar-mix-3x_semantickitti"
CONFIGS = {
    "second": "second/second_hv_secfpn_8xb6-80e_kitti-3d-3class",
    "pointpillars": "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class",
    "centerpoint": "centerpoint/centerpoint_voxel01_second_secfpn_8xb4-cyclic-20e_nus-3d",
    "pv_rcnn": "pv_rcnn/pv_rcnn_8xb2-80e_kitti-3d-3class",
    "parta2": "parta2/parta2_hv_secfpn_8xb2-cyclic-80e_kitti-3d-3class",
    "cylinder3d": "cylinder3d/cylinder3d_4xb4-3x_semantickitti",
    "spvcnn": "spvcnn/spvcnn_w16_8xb2-amp-15e_semantickitti",
    "paconv": "paconv/paconv_ssg_8xb8-cosine-150e_s3dis-seg",
    "paconv_cuda": "paconv/paconv_ssg-cuda_8xb8-cosine-200e_s3dis-seg",
    **{
        f"minkunet_{backend}": f"minkunet/minkunet34_w32_{backend}_{MIXED}"
        for backend in ("spconv", "minkowski", "torchsparse")
    },
}


def batch(name, count):
    data = {"inputs": {"points": []}, "data_samples": []}
    for seed in range(count):
        points, boxes = scan(seed, 4200)
        sample = Det3DDataSample(metainfo={"box_type_3d": LiDARInstance3DBoxes})
        if name == "centerpoint":  # with an age, and velocities
            points, boxes = (
                torch.nn.functional.pad(points, (0, 1)),
                torch.nn.functional.pad(boxes, (0, 2)),
            )
        elif name.startswith("paconv"):  # a small room with colours, and in training positions
            points = torch.cat(
                [points[:, :3] / 8, points[:, 3:].expand(-1, 3), points[:, :3] / 13], 1
            )
        labels = torch.full((3,), 0 if name == "centerpoint" else 2)
        boxes = LiDARInstance3DBoxes(boxes, box_dim=boxes.shape[1])
        sample.gt_instances_3d = InstanceData(bboxes_3d=boxes, labels_3d=labels)
        sample.gt_pts_seg = PointData(pts_semantic_mask=(points[:, 3] * 5).long())
        data["inputs"]["points"].append(points)
        data["data_samples"].append(sample)
    return data


def run(name, device, trains):
    config = Config.fromfile(Path(mmdet3d.__file__).parent / f".mim/configs/{CONFIGS[name]}.py")
    if name.startswith("paconv"):
        config.model.test_cfg.mode = "whole"
    model = MODELS.build(config.model)
    seed_weights(model)
    model, maps = model.to(device).eval(), []
    neck = getattr(model, "neck", None) or getattr(model, "pts_neck", None)
    if neck is not None:
        neck.register_forward_hook(lambda _, __, out: maps.append(out[0].detach()))
    (found,) = predict(model, lambda: model.test_step(batch(name, 1)))
    assert neck is None or found.pred_instances_3d.bboxes_3d.tensor.isfinite().all()
    output = maps[-1][:, :16] if maps else found.pts_seg_logits.pts_seg_logits

    def loss():
        terms = model(**model.data_preprocessor(batch(name, 2), True), mode="loss")
        return model.parse_losses(terms)[0]

    if trains:
        train(model.train(), loss, steps=1 if device == "cpu" else 2)
    return output


if __name__ == "__main__":
    DefaultScope.get_instance("models", scope_name="mmdet3d")
    main(run, CONFIGS)
