"""Converted checkpoints, beside what OpenPCDet's own code gave with the same seeded weights.

To record that anew, name a checkout in MMSPARSE_OPENPCDET, and run this file with the project's
folder and tests/ in PYTHONPATH.
"""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from openpcdet_files import comparable, saved, their_state
from toy_checkpoints import Calls

from benchmarks.openpcdet_models import Detector, by_site, checkout, enter, share_matched
from mmsparse import load_model
from mmsparse.checkpoints.restore import restore_foreign_model
from mmsparse.checkpoints.source import read_source
from mmsparse.cli import convert
from mmsparse.datasets import simulate_scene
from mmsparse.engine import load_config
from mmsparse.models import Batch, HungarianAssigner

RECORDING = Path(__file__).resolve().parents[1] / "vectors/openpcdet.npz"
KITTI = ["Car", "Pedestrian", "Cyclist"]  # in their order
ANCHOR_RECIPE = {
    "own_class_only": True,
    "per_sample_loss": True,
    "assigner": dict(type="MaxIoUAssigner", claim_above=0),
    "anchors.Pedestrian.iou": [0.35, 0.5],
    "anchors.Cyclist.iou": [0.35, 0.5],
}
CENTRE_RECIPE = {"loss_weights": [1, 0.25, 0.25], "yaw_weight": 0.2, "candidates": 60}
NUSCENES_RANGE = [-7.2, -7.2, -5, 7.2, 7.2, 3]
# Our config, a small range, and the keys of our head that give their losses.
CASES = {
    "SECOND": ("second_kitti", [-6.4, -4.8, -3, 6.4, 4.8, 1], ANCHOR_RECIPE),
    "PointPillars": ("pointpillars_kitti", [-6.4, -5.12, -3, 6.4, 5.12, 1], ANCHOR_RECIPE),
    "CenterPoint": ("centerpoint_nuscenes", NUSCENES_RANGE, CENTRE_RECIPE),
    "VoxelNeXt": ("voxelnext_nuscenes", NUSCENES_RANGE, {"candidates": 60}),
    "TransFusion-L": ("transfusion_nuscenes", NUSCENES_RANGE, {"dropout": 0}),
}


def our_config(name, **overrides):
    config, point_range, head = CASES[name]
    settings = {f"model.bbox_head.{key}": value for key, value in head.items()}
    if "nuscenes" in config:
        settings["voxel_size"] = [0.075, 0.075, 0.2]
    return load_config(config, {"point_range": point_range, **settings, **overrides})


def samples(classes, width):
    """Two scans with 5 and 3 boxes, whose labels follow `classes`."""
    sizes = np.array([[3.8, 1.7, 1.5], [0.7, 0.6, 1.8], [1.8, 0.7, 1.7]])
    for seed, count in enumerate((5, 3)):
        rng, points = np.random.default_rng(seed), simulate_scene(seed, 16, 128)["points"]
        points[:, :2] /= 2
        places = np.c_[np.linspace(-5, 5, count), rng.uniform(-4, 4, count), [-1.7] * count]
        kinds = (np.arange(count) * 2 + seed) % len(classes)
        boxes = np.c_[places + 0.11, sizes[kinds % 3], rng.uniform(-3, 3, count)]
        yield {
            "points": np.c_[points, rng.random((len(points), width - 4))].astype(np.float32),
            "boxes": boxes.astype(np.float32),
            "velocities": rng.normal(size=(count, 2)).astype(np.float32),
            "names": np.array(classes)[kinds],
        }


def recorded(name):
    with np.load(RECORDING) as file:
        found = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}
    return found, their_state(json.loads(found["shapes"].tobytes()), found["statistics"])


def some(rows):
    return rows.detach().flatten(0, -2)[:: rows[..., 0].numel() // 40].float().cpu().numpy()


def by_query(labels, cells, numbers):
    return numbers.take_along_dim((cells * 100 + labels).argsort(1)[..., None], 1)


def our_outputs(name, model, outputs):
    """Some rows, with the columns in the order of `their_outputs`."""
    if name == "TransFusion-L":
        cells = (outputs.places.long() * torch.tensor([1, 24], device=outputs.heat.device)).sum(2)
        values = torch.cat([outputs.values[..., :2] + outputs.places, outputs.values[..., 2:]], 2)
        queries = by_query(outputs.labels, cells, torch.cat([outputs.logits, values], 2))
        return np.c_[some(outputs.heat)[:40], some(queries)[:40]]
    if name == "VoxelNeXt":
        return some(outputs.features[np.lexsort(outputs.coords.cpu().numpy().T[::-1])])
    if name == "CenterPoint":
        return some(outputs)
    order = [model.classes.index(one) for one in KITTI]
    return some(outputs.view(-1, 3, 2, 12)[:, order][..., [*order, *range(3, 12)]].flatten(1))


def their_outputs(name, head, batch):
    if name == "TransFusion-L":
        maps = batch["spatial_features_2d"]
        found = head.predict(maps)
        parts = [found[key] for key in ("heatmap", "center", "height", "dim", "rot", "vel")]
        # It does not keep the queries' cells, but each has scores of its own.
        heat, scores = found["dense_heatmap"].sigmoid().flatten(2), found["query_heatmap_score"]
        own = scores.gather(1, head.query_labels[:, None])[:, 0]
        of_class = heat.take_along_dim(head.query_labels[..., None], 1)
        cells = (of_class - own[..., None]).abs().argmin(2)
        queries = by_query(head.query_labels, cells, torch.cat(parts, 1).transpose(1, 2))
        return np.c_[some(found["dense_heatmap"].movedim(1, -1))[:40], some(queries)[:40]]
    found = head.forward_ret_dict
    if "pred_dicts" not in found:
        parts = (found[f"{key}_preds"].flatten(0, 2) for key in ("cls", "box", "dir_cls"))
        return some(torch.cat([part.unflatten(1, (6, -1)) for part in parts], 2).flatten(1))
    parts = [task["hm"] for task in found["pred_dicts"]]
    for task in found["pred_dicts"]:
        parts += [task["center"], task["center_z"], task["dim"], task["rot"].flip(1), task["vel"]]
    rows = torch.cat(parts, 1).movedim(1, -1)
    return some(rows[by_site(batch["encoded_spconv_tensor"])] if name == "VoxelNeXt" else rows)


class TheirMatching(HungarianAssigner):
    """Their IoU takes the middle of a box for its bottom."""

    def match(self, found, logits, boxes, *rest):
        found, boxes = found.clone(), boxes.clone()
        for raised in (found, boxes):
            raised[..., 2] += raised[..., 5] / 2
        return super().match(found, logits, boxes, *rest)


@pytest.mark.parametrize("name", CASES)
def test_outputs_boxes_and_losses_are_theirs(name, tmp_path, device):
    want, state = recorded(name)
    model = restore_foreign_model(our_config(name), saved(state, tmp_path / "theirs.pth"))[0]
    model, classes = model.to(device).eval(), model.classes
    if name == "TransFusion-L":
        model.bbox_head.assigner = TheirMatching()
    theirs = KITTI if len(classes) == 3 else list(classes)
    scans = list(samples(theirs, model.in_channels))
    batch = Batch.pack([s | {"labels": list(map(classes.index, s["names"]))} for s in scans])
    with torch.no_grad():
        outputs = model(model.prepare(batch).voxels)
        np.testing.assert_allclose(our_outputs(name, model, outputs), want["outputs"], atol=2e-3)
        found = model.bbox_head.decode(outputs)[0]
        terms = model.train().loss(model.prepare(batch))
    labels = [theirs.index(classes[label]) for label in found["labels"]]
    velocities = found.get("velocities", found["boxes"][:, :0])
    got = comparable(found["boxes"], found["scores"], labels, velocities)
    assert len(got) > 20 and share_matched(got, want["boxes"], 0.005) >= 0.98
    terms["box"] += terms.pop("velocity", 0)
    np.testing.assert_allclose([term.item() for term in terms.values()], want["losses"], rtol=1e-3)


@pytest.fixture(scope="module")
def voxelnext():
    return recorded("VoxelNeXt")[1]


@pytest.mark.parametrize("axes", [(-1, -2), (-2, -1)])  # spconv 1, and 2.1 on the CPU
def test_older_layouts_and_other_orders_of_classes(voxelnext, tmp_path, axes):
    def older(weight):
        moved = weight.movedim((0, -1), axes)
        return weight.reshape(moved.shape) if weight.shape[1] == 1 else moved

    config = our_config("VoxelNeXt")
    want = restore_foreign_model(config, saved(voxelnext, tmp_path / "new.pth"))[1]["state_dict"]
    old = {f"module.{key}": older(one) if one.dim() > 1 else one for key, one in voxelnext.items()}
    tasks = [task[::-1] for task in config.model["bbox_head"]["tasks"][::-1]]
    config = our_config("VoxelNeXt", **{"model.bbox_head.tasks": tasks})
    got = restore_foreign_model(config, saved(old, tmp_path / "old.pth"))[1]["state_dict"]
    for key, tensor in want.items():
        if "task_heads" in key:
            *start, task, rest = key.split(".", 3)
            key = ".".join([*start, str(5 - int(task)), rest])
        assert torch.equal(got[key], tensor.flip(0) if "heatmap.1." in key else tensor)


def test_the_command_sets_what_their_weights_need_and_runs_no_code(tmp_path):
    state, theirs, ours = (
        recorded("PointPillars")[1],
        tmp_path / "theirs.pth",
        tmp_path / "ours.pth",
    )
    torch.save({"model_state": state, "it": Calls(open, (str(tmp_path / "ran"), "w"))}, theirs)
    options = ["--cfg-options", "model.bbox_head.max_boxes=7", "point_range=[0,0,-3,5.12,5.12,1]"]
    assert convert.main(["pointpillars_kitti", str(theirs), str(ours), *options]) == 0
    model = load_model(ours, device="cpu").module
    assert model.middle_encoder.absolute_xyz and model.bbox_head.nms_across_classes
    assert model.bbox_head.max_boxes == 7 and not (tmp_path / "ran").exists()
    direct = load_model(theirs, our_config("PointPillars"), device="cpu").module
    torch.testing.assert_close(direct.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="start from what `mmsparse convert` makes"):
        read_source(theirs)


def test_files_that_do_not_fit_are_refused(tmp_path):
    state, path = recorded("PointPillars")[1], tmp_path / "theirs.pth"
    for config, changes, message in (
        ("second_kitti", {}, r"it lacks backbone_\dd\."),
        ("minkunet34_semantickitti", {}, "the config's model is a VoxelSegmentor"),
        ("pointpillars_kitti", {"roi_head.fc.weight": torch.ones(1)}, "no place for roi_head.fc"),
        ("pointpillars_kitti", {"dense_head.conv_cls.bias": torch.ones(2)}, r"bias is \(2,\), and"),
    ):
        with pytest.raises(ValueError, match=message):
            restore_foreign_model(load_config(config), saved(state | changes, path))


def record(name):
    def shrink(config):
        config.DATA_CONFIG.POINT_CLOUD_RANGE = CASES[name][1]
        config.DATA_CONFIG.DATA_PROCESSOR[1].SHUFFLE_ENABLED.train = False
        config.MODEL.DENSE_HEAD.DROPOUT = 0.0
        config.MODEL.DENSE_HEAD.get("POST_PROCESSING", {}).update(MAX_OBJ_PER_SAMPLE=60)

    car = np.array([[0, 0, -1, 4, 2, 1.5, 0]], np.float32)
    detector = Detector(name, [(simulate_scene(0, 16, 128)["points"], car)], shrink)
    model, dataset, scans = detector.model, detector.dataset, []
    for scan in samples(dataset.class_names, dataset.point_feature_encoder.num_point_features):
        boxes = np.c_[scan["boxes"], scan["velocities"][:, : 2 * (len(dataset.class_names) > 3)]]
        boxes[:, 2] += boxes[:, 5] / 2
        scan = {"points": scan["points"], "gt_boxes": boxes, "gt_names": scan["names"]}
        scans.append(dataset.prepare_data(scan))
    collated = dataset.collate_batch(scans)
    detector.batch = copy.deepcopy(collated)  # their centre heads write into its labels

    def statistics():
        kept = [one for key, one in model.state_dict().items() if "running_" in key]
        return torch.cat(kept).half().cpu().numpy()

    shapes = {key: list(one.shape) for key, one in model.state_dict().items()}
    model.load_state_dict(their_state(shapes, statistics()))
    detector.fit_norms()
    found = {"shapes": np.frombuffer(json.dumps(shapes).encode(), "u1"), "statistics": statistics()}
    model.load_state_dict(their_state(shapes, found["statistics"]))
    detector.batch = collated
    with torch.no_grad():
        first = model.eval()(batch := detector.on_device())[0][0]
        found["outputs"] = their_outputs(name, model.dense_head, batch)
        log = model.train()(detector.on_device())[1]
    boxes, scores, labels = (first[f"pred_{key}"].cpu() for key in ("boxes", "scores", "labels"))
    boxes[:, 2] -= boxes[:, 5] / 2
    found["boxes"] = comparable(boxes.numpy(), scores, labels - 1, boxes[:, 7:]).astype("f4")
    terms = ("rpn_loss_cls", "rpn_loss_loc", "rpn_loss_dir", "hm_loss", "loc_loss")
    terms += ("loss_heatmap", "loss_cls", "loss_bbox")
    sums = ([value for key, value in log.items() if key.startswith(term)] for term in terms)
    found["losses"] = np.array([sum(values) for values in sums if values])
    return {f"{name}/{key}": array for key, array in found.items()}


if __name__ == "__main__":
    enter(checkout(), "mmsparse")
    np.savez_compressed(RECORDING, **{k: v for name in CASES for k, v in record(name).items()})
