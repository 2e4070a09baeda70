import numpy as np
import pytest
from toy_checkpoints import cloud, save_lively
from toy_configs import voxelnext

from mmsparse import load_model
from mmsparse.engine import evaluate_checkpoint
from mmsparse.models import VoxelDetector
from mmsparse.models.voting import build_test_augmentation
from mmsparse.structures import Field

RANGE = [-50, -50, -5, 50, 50, 5]
NOTHING = dict(boxes=np.zeros((0, 7)), scores=np.zeros(0), labels=np.zeros(0, int))


def fused(settings, detect, point_range=RANGE):
    points = np.array([[10, 3, -1], [12, 4, -1]], np.float32)  # an object's middle, and its front
    return build_test_augmentation(settings).fused_boxes(
        points, Field("point"), detect, point_range
    )


def oracle(points):
    ahead = points[1] - points[0]
    box = [*points[0], *np.linalg.norm(ahead) * np.array([2, 1, 1]), np.arctan2(ahead[1], ahead[0])]
    return dict(boxes=np.array([box]), scores=np.array([0.8]), labels=np.array([2])) | dict(
        velocities=ahead[None, :2]
    )


def test_every_copy_is_moved_back():
    moves = dict(scales=[0.8, 1.1], angles=[0.4, -2], flips=["neither", "x", "y", "xy"])
    got, want = fused(moves, oracle), fused({}, oracle)
    assert want["boxes"][0, [0, 1, 6]] == pytest.approx([10, 3, np.arctan(0.5)])
    for key in want:
        np.testing.assert_allclose(got[key], want[key], atol=1e-5)


def test_a_miss_lowers_a_score_only_within_the_range():
    def in_front(points):
        return oracle(points) if points[0, 0] > 0 else NOTHING | {"velocities": np.zeros((0, 2))}

    flips = dict(flips=["neither", "x"])
    assert fused(flips, in_front)["scores"].tolist() == [0.4]
    assert fused(flips, in_front, [0, *RANGE[1:]])["scores"].tolist() == [0.8]
    assert fused(flips, lambda _: NOTHING)["boxes"].shape == (0, 7)


def test_copies_vote_on_place_and_direction_within_a_class():
    def found(*rows):  # x, yaw, score, label
        x, yaw, scores, labels = np.array(rows).T
        boxes = np.c_[x, np.tile([0, 0, 4, 2, 1], (len(x), 1)), yaw]
        return dict(boxes=boxes, scores=scores, labels=labels.astype(int))

    copies = iter(
        [
            found([0, 3.1, 0.4, 0], [0.1, 0, 0.09, 0]),  # one copy's boxes stay apart
            found([0.5, 0.1, 0.3, 0], [0, 0, 0.6, 1]),
            found([1, -0.1, 0.3, 0]),
        ]
    )
    got = fused(dict(angles=[0, 0, 0]), lambda _: next(copies))
    assert got["labels"].tolist() == [0, 1, 0]
    assert got["scores"] == pytest.approx([1 / 3, 0.2, 0.03])
    assert got["boxes"][0, [0, 6]] == pytest.approx([0.45, 0.4 * (3.1 - np.pi)])


def test_testing_votes_and_predict_does_on_request(tmp_path, monkeypatch):
    copies = dict(flips=["neither", "y"])
    config = voxelnext(model__test_augmentation=copies, val_dataset__length=1)
    path, points = save_lively(config, tmp_path / "model.pth"), cloud(800)
    plain, voting = (load_model(path, device="cpu", vote=vote) for vote in (False, True))
    once, got = plain.predict(points), voting.predict(points)
    mirrored = voting.predict(points * np.float32([1, -1, 1, 1]))
    assert len(got.labels) > len(once.labels) > 0 == len(voting.predict(points[:0]).labels)
    np.testing.assert_allclose(got.boxes[:, :2] * [1, -1], mirrored.boxes[:, :2], atol=1e-4)

    passes, forward = [], VoxelDetector.forward
    monkeypatch.setattr(VoxelDetector, "forward", lambda *a: passes.append(1) or forward(*a))
    evaluate_checkpoint(config, path)
    assert len(passes) == 2
