"""Converted two-stage detectors, beside what OpenPCDet's own code gave with the same weights.

To record that anew, name a checkout in MMSPARSE_OPENPCDET, and run this file with the project's
folder and tests/ in PYTHONPATH.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from openpcdet_files import comparable, saved, their_state

from benchmarks.openpcdet_models import Detector, checkout, enter, share_matched
from mmsparse.checkpoints.restore import restore_foreign_model
from mmsparse.datasets import simulate_scene
from mmsparse.engine import load_config
from mmsparse.models import Batch, Detections

RECORDING = Path(__file__).resolve().parents[1] / "vectors/openpcdet_two_stage.npz"
CONFIGS = {"Voxel R-CNN": "voxel_rcnn_kitti", "PV-RCNN": "pv_rcnn_kitti"}
# The stock networks, on less of everything.
SIZES = dict(point_range=[-9.6, -9.6, -3, 9.6, 9.6, 1], proposals=100, keypoints=256)
SAMPLED = 12
# Proposals that hold nothing score alike, and NMS takes equals in any order. As after training,
# they lie below the threshold: at 0.473 in PV-RCNN, by the sign that `weights` gives its scores.
THRESHOLDS = {"Voxel R-CNN": 0.1, "PV-RCNN": 0.48}
LOSSES = {
    "class": "rpn_loss_cls",
    "box": "rpn_loss_loc",
    "direction": "rpn_loss_dir",
    "roi_score": "rcnn_loss_cls",
    "roi_box": "rcnn_loss_reg",
    "roi_corner": "rcnn_loss_corner",
    "roi_keypoint": "point_loss_cls",
}


def clouds():
    """Both reach beyond the range, and the second has fewer points than there are keypoints."""
    return simulate_scene(0, 16, 192)["points"], simulate_scene(1, 16, 128)["points"][::9]


def annotations(classes):
    """For each cloud, 6 true boxes with their labels, and 2 rough proposals for each of those."""
    rng, labels = np.random.default_rng(0), np.arange(12).reshape(2, 6) % classes
    sizes = np.array([[3.8, 1.7, 1.5], [0.7, 0.6, 1.8], [1.8, 0.7, 1.7]])[labels]
    places = np.stack([np.c_[np.linspace(-8, 8, 6), rng.uniform(-7, 7, 6), [-1.7] * 6]] * 2)
    boxes = np.c_[places + 0.11, sizes, rng.uniform(-3, 3, (2, 6, 1))].astype(np.float32)
    rois = boxes.repeat(2, 1) + rng.normal(0, 0.1, (2, SAMPLED, 7)).astype(np.float32)
    rois[:, ::3, 6] += np.pi
    roi_labels = labels.repeat(2, 1)
    roi_labels[:, -1] = 0  # of another class than its box, where there are several
    return boxes, labels, rois, roi_labels


def as_proposals(boxes, labels, device):
    boxes, labels = torch.tensor(boxes, device=device), torch.tensor(labels, device=device)
    return Detections(boxes, torch.ones_like(boxes[..., 0]), labels, boxes.isfinite().all((1, 2)))


def weights(shapes, statistics):
    """As after training, each stage moves a box by little.

    Wilder weights magnify rounding, until proposals differ by enough to move neighbours across the
    edges of balls. OpenPCDet then disagrees with itself when its convolutions round another way.
    """
    state = their_state(shapes, statistics)
    gains = {
        "dense_head.conv_box": 0.02,
        "roi_head.reg_pred_layer": 0.1,
        "roi_head.reg_layers.7": 0.1,
        "roi_head.cls_layers.7": -1,
    }
    return {key: one * gains.get(key.rpartition(".")[0], 1) for key, one in state.items()}


def our_model(name, state, folder):
    settings = {
        "point_range": SIZES["point_range"],
        "model.roi_head.proposals": SIZES["proposals"],
        "model.roi_head.dropout": 0,
        "model.roi_head.score_threshold": THRESHOLDS[name],
    }
    if name == "PV-RCNN":
        settings["model.roi_head.pooling.keypoints"] = SIZES["keypoints"]
    config = load_config(CONFIGS[name], settings)
    return restore_foreign_model(config, saved(state, folder / "theirs.pth"))[0]


def box_table(found):
    """From each cloud's boxes, scores and labels. The last column is the cloud."""
    return np.concatenate([comparable(*one, [i] * len(one[0])) for i, one in enumerate(found)])


def recorded(name):
    with np.load(RECORDING) as file:
        found = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}
    return found, weights(json.loads(found["shapes"].tobytes()), found["statistics"])


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_outputs_boxes_and_losses_are_theirs(name, tmp_path, device):
    want, state = recorded(name)
    model = our_model(name, state, tmp_path).to(device).eval()
    boxes, labels, *sampled = annotations(len(model.classes))
    samples = zip(clouds(), boxes, labels, strict=True)
    batch = Batch.pack([dict(points=p, boxes=own, labels=kinds) for p, own, kinds in samples])
    stage = model._first_stage(model.prepare(batch))[1]
    for got, rois in zip(stage.proposals.boxes.cpu().numpy(), want["rois"], strict=True):
        assert share_matched(got, rois, 1e-4) >= 0.98
    found = model.predict(model.prepare(batch))
    got = box_table((one["boxes"], one["scores"], one["labels"]) for one in found)
    assert len(np.unique(want["boxes"][:, 8].round(6))) == len(want["boxes"])
    assert len(got) >= 50 and share_matched(got, want["boxes"], 0.005) >= 0.98

    # Raw outputs have a tighter bound, so they are compared on the very same proposals.
    stage = stage._replace(proposals=as_proposals(want["rois"], want["roi_labels"], device))
    outputs = model.roi_head(stage, stage.proposals.boxes)[0].cpu().numpy()
    assert (np.abs(outputs - want["outputs"]).max(2) < 1e-3).mean() >= 0.98

    model.roi_head.propose = lambda *_: as_proposals(*sampled, device)
    model.roi_head.sampler.sample = lambda *_: torch.arange(SAMPLED, device=device).expand(2, -1)
    terms = model.train().loss(model.prepare(batch))
    assert list(terms) == list(LOSSES)[: len(terms)] and want["losses"].all()
    np.testing.assert_allclose([term.item() for term in terms.values()], want["losses"], rtol=1e-3)


def test_the_other_second_stage_is_refused(tmp_path):
    state = recorded("Voxel R-CNN")[1]
    with pytest.raises(ValueError, match=r"it lacks .*pfe\."):
        our_model("PV-RCNN", state, tmp_path)


def raised(boxes, share):
    """A copy, with z moved up by a `share` of the height."""
    boxes = np.array(boxes)
    boxes[..., 2] += share * boxes[..., 5]
    return boxes


def record(name):
    def shrink(config):
        config.DATA_CONFIG.POINT_CLOUD_RANGE = SIZES["point_range"]
        config.DATA_CONFIG.DATA_PROCESSOR[1].SHUFFLE_ENABLED.train = False
        config.MODEL.ROI_HEAD.NMS_CONFIG.TEST.NMS_POST_MAXSIZE = SIZES["proposals"]
        config.MODEL.ROI_HEAD.TARGET_CONFIG.ROI_PER_IMAGE = SAMPLED
        config.MODEL.POST_PROCESSING.SCORE_THRESH = THRESHOLDS[name]
        config.MODEL.get("PFE", {}).update(NUM_KEYPOINTS=SIZES["keypoints"])

    def statistics():
        kept = [one for key, one in model.state_dict().items() if "running_" in key]
        return torch.cat(kept).half().cpu().numpy()

    car = np.array([[5, 0, -1, 4, 2, 1.5, 0]], np.float32)
    detector = Detector(name, [(points, car) for points in clouds()], shrink)
    model, head = detector.model, detector.model.roi_head
    head.proposal_target_layer.subsample_rois = lambda **_: torch.arange(SAMPLED)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    shapes = {key: list(one.shape) for key, one in model.state_dict().items()}
    model.load_state_dict(weights(shapes, statistics()))
    detector.fit_norms()
    found = {"shapes": np.frombuffer(json.dumps(shapes).encode(), "u1"), "statistics": statistics()}
    model.load_state_dict(weights(shapes, found["statistics"]))

    boxes, labels, rois, roi_labels = annotations(len(detector.config.CLASS_NAMES))
    detector.batch["gt_boxes"] = np.c_[raised(boxes, 0.5), labels[..., None] + 1].astype("f4")
    decode = head.generate_predicted_boxes

    def watched(batch_size, rois, cls_preds, box_preds):
        outputs = torch.cat([cls_preds, box_preds], 1).view(batch_size, -1, 8)
        found.update(rois=raised(rois.tolist(), -0.5).astype("f4"), outputs=outputs.cpu().numpy())
        return decode(batch_size, rois, cls_preds, box_preds)

    head.generate_predicted_boxes = watched
    with torch.no_grad():
        predictions = model.eval()(batch := detector.on_device())[0]
        found["roi_labels"] = batch["roi_labels"].cpu().numpy() - 1
        given = as_proposals(raised(rois, 0.5), roi_labels + 1, batch["rois"].device)
        sampled = dict(zip(("rois", "roi_scores", "roi_labels"), given, strict=False))
        log = model.train()(detector.on_device() | sampled)[1]
    rows = (
        [one[f"pred_{key}"].cpu().numpy() for key in ("boxes", "scores", "labels")]
        for one in predictions
    )
    found["boxes"] = box_table((raised(b, -0.5), s, kinds - 1) for b, s, kinds in rows).astype("f4")
    found["losses"] = np.array([log[term] for term in LOSSES.values() if term in log])
    return {f"{name}/{key}": array for key, array in found.items()}


if __name__ == "__main__":
    enter(checkout(), "mmsparse")
    np.savez_compressed(RECORDING, **{k: v for name in CONFIGS for k, v in record(name).items()})
