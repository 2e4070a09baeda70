import pickle

import numpy as np
import pytest
from lidar_files import box_at, inside, points_in, to_local, write_kitti, write_semantic_scan
from torch.utils.data import DataLoader

from mmsparse.datasets import KittiDataset, SemanticKittiDataset, SimulatedDataset, transforms
from mmsparse.registry import TRANSFORMS
from mmsparse.structures import Field
from mmsparse.utils.boxes import bev_iou

RANGE = (0, -40, -3, 70.4, 40, 1)
DETECTION = [
    dict(type="PasteObjects", fill_to=dict(Car=12, Pedestrian=6)),
    dict(type="JitterObjects"),
    dict(type="RandomFlip"),
    dict(type="RandomRotate"),
    dict(type="RandomScale"),
    dict(type="FilterRange", point_range=RANGE),
    dict(type="ShufflePoints"),
]
MIXES = [dict(type="LaserMix"), dict(type="PolarMix", paste_classes=["car"])]
SEGMENTATION = [dict(type="RandomChoice", transforms=MIXES), *DETECTION[2:]]


def apply(transform, boxes, labels=None, seed=0):
    """Transforms a scene of 20 points in each box, and one more outside them all."""
    points = np.concatenate([*(points_in(box, 20) for box in boxes), [[1, 2, 30, 0]]])
    before = {
        "points": points.astype("f4"),
        "boxes": np.array(boxes, "f4"),
        "labels": np.array(labels or [0] * len(boxes)),
    }
    after = {key: value.copy() for key, value in before.items()}
    transform(after, np.random.default_rng(seed), None)
    return before, after


@pytest.mark.parametrize(
    ("transform", "box", "handedness"),
    [
        (transforms.RandomFlip(y=1), [10, -5, -1.7, 4, 1.8, 1.5, -3], -1),
        (transforms.RandomFlip(y=0, x=1), [-10, 5, -1.7, 4, 1.8, 1.5, np.pi - 3], -1),
        (transforms.RandomFlip(y=0), box_at(10, 5, 3), 1),
        (transforms.RandomRotate([np.pi / 2] * 2), box_at(-5, 10, 3 - 1.5 * np.pi), 1),
        (transforms.RandomScale((2, 2)), [20, 10, -3.4, 8, 3.6, 3, 3], 1),
    ],
)
def test_points_move_with_their_boxes(transform, box, handedness):
    before, after = apply(transform, [box_at(10, 5, 3)])
    np.testing.assert_allclose(after["boxes"], [box], atol=1e-5)
    expected = to_local(before["points"], before["boxes"][0]) * [1, handedness, 1]
    np.testing.assert_allclose(to_local(after["points"], box), expected, atol=1e-5)
    np.testing.assert_array_equal(after["points"][:, 3], before["points"][:, 3])


def test_a_shift_moves_positions_alike_and_no_velocity():
    shift, offsets = transforms.RandomShift((2, 0.5, 0)), []
    for seed in range(200):
        sample = {
            "points": np.ones((3, 4)),
            "boxes": np.ones((1, 7)),
            "velocities": np.ones((1, 2)),
        }
        shift(sample, np.random.default_rng(seed), None)
        offsets.append(sample["boxes"][0] - 1)
        assert (sample["points"] - 1 == offsets[-1][:4]).all() and (sample["velocities"] == 1).all()
    np.testing.assert_allclose(np.std(offsets, 0), [2, 0.5, 0, 0, 0, 0, 0], rtol=0.15)
    with pytest.raises(ValueError, match="translation_std must not be negative"):
        transforms.RandomShift((1, 1, -1))


def test_range_filter():
    xyz = [[0, -40, -3], [70.5, 0, 0], [5, 40, 0], [5, 0, 1], [-1, 0, 0], [5, 0, 0]]
    sample = {
        "points": np.pad(np.array(xyz, "f4"), [(0, 0), (0, 1)]),
        "point_labels": np.arange(6),
        "boxes": np.pad(np.array(xyz, "f4"), [(0, 0), (0, 4)]),
        "labels": np.arange(6),
    }
    transforms.FilterRange(RANGE)(sample, None, None)
    assert sample["points"][:, :3].tolist() == [xyz[0], xyz[5]]
    assert sample["point_labels"].tolist() == [0, 5]
    assert sample["labels"].tolist() == [0, 3, 5]  # a box's height plays no part


def test_shuffle_keeps_points_with_their_labels():
    sample = {"points": np.arange(200).reshape(50, 4), "point_labels": np.arange(50)}
    transforms.ShufflePoints()(sample, np.random.default_rng(0), None)
    assert sample["point_labels"].tolist() != sorted(sample["point_labels"]) == list(range(50))
    np.testing.assert_array_equal(sample["points"][:, 0], 4 * sample["point_labels"])


def test_random_choice_applies_one_of_its_transforms():
    choice = transforms.RandomChoice([transforms.RandomScale((s, s)) for s in (2, 3)])
    seen = {apply(choice, [box_at(1, 0)], seed=seed)[1]["boxes"][0, 0] for seed in range(12)}
    assert seen == {2, 3}


@pytest.mark.parametrize("seed", range(4))
def test_jitter_moves_objects_whole_and_never_into_each_other(seed):
    boxes = [box_at(10 + 5 * (i % 3), 2.5 * (i // 3)) for i in range(9)]
    before, after = apply(transforms.JitterObjects(), boxes, [0] * 8 + [-1], seed)
    assert (after["boxes"] != before["boxes"]).any(1).tolist() == [True] * 8 + [False]
    assert np.count_nonzero(bev_iou(after["boxes"], after["boxes"])) == 9
    for index in range(9):
        rows = slice(20 * index, 20 * index + 20)
        old, new = (to_local(s["points"][rows], s["boxes"][index]) for s in (before, after))
        np.testing.assert_allclose(new, old, atol=1e-5)
    assert after["points"][-1].tolist() == [1, 2, 30, 0]


def test_jitter_leaves_an_object_that_has_no_room():
    turn = transforms.JitterObjects((0, 0, 0), (1, 2))
    before, after = apply(turn, [box_at(10, 0), box_at(10, 2), box_at(30, 0)])
    assert (after["boxes"] != before["boxes"]).any(1).tolist() == [False, False, True]
    np.testing.assert_array_equal(after["points"][:40], before["points"][:40])


def test_pasting_avoids_collisions_and_clears_the_ground(tmp_path):
    frames = [
        [("Car", box_at(10, 0), 11), ("Van", box_at(20, 0), 12)],
        [("Car", box_at(11, 1), 13), ("Car", box_at(21, 1), 14)],  # on the Car and on the Van
        [("Car", box_at(30, 0), 15), ("Car", box_at(40, 0), 4), ("Cyclist", box_at(50, 0), 16)],
        [("Car", box_at(31, 0), 15), ("Car", [45, 10, -2, 4, 1.8, 1.5, 0], 17)],
    ]
    paste = dict(type="PasteObjects", fill_to=dict(Car=20), min_points=5)
    dataset = KittiDataset(write_kitti(tmp_path, frames), "train", ["Car", "Cyclist"], [paste])
    outcomes = set()
    for seed in range(8):
        sample = dataset.sample(0, seed)
        boxes = sample["boxes"][sample["boxes"][:, 0].argsort()]
        outcomes.add(tuple(boxes[:, 0].round()))
        assert sample["labels"].tolist() == [0, 0, 0]
        # The sunken car brings one ground point along, which replaces the scene's own.
        assert [inside(sample["points"], box).sum() for box in boxes] == [11, 15, 18]
    assert outcomes == {(10, 30, 45), (10, 31, 45)}


def test_pasting_fills_up_to_the_count(tmp_path):
    cars = [("Car", box_at(10, 3 * i), 9) for i in range(5)]
    walkers = [("Pedestrian", box_at(20, 3 * i), 9) for i in range(5)]
    write_kitti(tmp_path, [[], cars, walkers])
    paste = dict(type="PasteObjects", fill_to=dict(Car=3, Pedestrian=2))
    dataset = KittiDataset(tmp_path, "train", ["Car", "Pedestrian"], [paste])
    assert [np.bincount(s["labels"]).tolist() for s in dataset] == [[3, 2], [5, 2], [3, 5]]


def two_scans(root, transform):
    """Mixes of scan 0 (road) with scan 1 (building, and car near x = 10): points, labels."""
    pitch, azimuth = np.radians(np.mgrid[-29.5:10, 0.5:360:3]).reshape(2, -1)
    points = 10 * np.column_stack([np.cos(azimuth), np.sin(azimuth), np.tan(pitch), 0 * pitch])
    write_semantic_scan(root, "08/0", points, np.full(len(points), 40))
    write_semantic_scan(root, "08/1", points, np.where(azimuth < 0.02, 10, 50))
    dataset = SemanticKittiDataset(root, "val", ["road", "building", "car"], [transform])
    samples = [dataset.sample(0, seed) for seed in range(10)]
    mixed = [(s["points"], s["point_labels"]) for s in samples if s["point_labels"].any()]
    assert mixed
    return mixed


def test_laser_mix_alternates_bands(tmp_path):
    for points, labels in two_scans(tmp_path, dict(type="LaserMix", bands=[4])):
        pitch = np.degrees(np.arctan(points[:, 2] / 10))
        assert len(points) == 40 * 120
        np.testing.assert_array_equal(labels > 0, (pitch < -18) | ((pitch > -11) & (pitch < -4)))


def test_polar_mix_swaps_half_the_turn(tmp_path):
    mix = dict(type="PolarMix", paste_classes=[], swap_probability=1)
    for points, labels in two_scans(tmp_path, mix):
        assert (labels == 0).sum() == (labels > 0).sum() == 20 * 120
        # Only a half circle has its mean so far from the centre.
        centre = points[labels > 0, :2].mean(0)
        assert np.linalg.norm(centre) == pytest.approx(20 / np.pi, abs=0.01)


def test_mix_3d_adds_a_whole_scan_that_its_own_transforms_moved(tmp_path):
    double = dict(type="RandomScale", scale_range=[2, 2])
    for points, labels in two_scans(
        tmp_path, dict(type="Mix3D", probability=1, transforms=[double])
    ):
        assert (labels == 0).sum() == (labels > 0).sum() == 40 * 120
        np.testing.assert_allclose(np.hypot(*points[:, :2].T), np.where(labels, 20, 10), rtol=1e-5)


def test_polar_mix_pastes_objects_three_times(tmp_path):
    mix = dict(type="PolarMix", paste_classes=["car"], swap_probability=0)
    for points, labels in two_scans(tmp_path, mix):
        assert np.bincount(labels).tolist() == [40 * 120, 0, 3 * 40]
        cars = points[labels == 2].reshape(3, 40, 4)
        np.testing.assert_allclose(np.hypot(cars[..., 0], cars[..., 1]), 10, rtol=1e-5)
        turns = (np.degrees(np.arctan2(cars[:, 0, 1], cars[:, 0, 0])) - 0.49) % 360
        assert turns[0] < 0.02 < turns[1] < 120 < turns[2] < 240


@pytest.mark.parametrize(
    ("task", "pipeline"), [("detection", DETECTION), ("segmentation", SEGMENTATION)]
)
def test_the_seed_decides_the_sample_in_any_process(task, pipeline):
    dataset = SimulatedDataset("train", pipeline=pipeline, task=task, length=4)
    first, other, again = dataset.sample(1, (0, 1)), dataset.sample(1, 2), dataset.sample(1, (0, 1))
    np.testing.assert_equal(again, first)
    np.testing.assert_equal(pickle.loads(pickle.dumps(dataset)).sample(1, (0, 1)), first)
    assert first["points"].dtype == np.float32
    assert not np.array_equal(first["points"], other["points"])


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_loader_workers_give_the_same_samples():
    dataset = SimulatedDataset("train", pipeline=DETECTION, length=4)
    dataset.check()
    expected = list(dataset)  # the box ops have started their threads before the fork
    loader = DataLoader(dataset, batch_size=4, num_workers=1, collate_fn=list, timeout=60)
    np.testing.assert_equal(list(loader), [expected])


@pytest.mark.parametrize("objects", [[], [("Car", box_at(150, 0), 9)]], ids=["none", "far"])
def test_frames_without_usable_boxes(tmp_path, objects):
    dataset = KittiDataset(write_kitti(tmp_path, [objects]), "train", pipeline=DETECTION)
    dataset.check()
    sample = dataset[0]
    assert len(sample["points"]) > 100
    assert (sample["boxes"].shape, sample["boxes"].dtype) == ((0, 7), "f4")
    assert (sample["labels"].shape, sample["labels"].dtype) == ((0,), "i8")


def test_a_scene_without_points():
    nothing = dict(type="FilterRange", point_range=(0, 0, 50, 1, 1, 51))
    assert SimulatedDataset("a", pipeline=[nothing, *DETECTION[1:]])[0]["points"].shape == (0, 4)


@pytest.mark.parametrize("step", [*DETECTION, *MIXES, SEGMENTATION[0]], ids=lambda s: s["type"])
def test_a_misspelt_key_is_an_error(step):
    with pytest.raises(TypeError, match="probabilty"):
        TRANSFORMS.build(dict(step, probabilty=1))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (dict(type="RandomFlip", y=50), "y must be a number from 0 to 1"),
        (dict(type="RandomRotate", angle_range=0.7), "angle_range must be 2 finite numbers"),
        (dict(type="RandomScale", scale_range=(1.1, 0.9)), r"must be \(low, high\)"),
        (dict(type="RandomScale", scale_range=(-0.05, 0.05)), "must be positive"),
        (dict(type="FilterRange", point_range=(0, 70, -40, 40, -3, 1)), "lowest x, y, z"),
        (dict(type="PasteObjects", fill_to=dict(Bus=3)), "unknown class 'Bus'"),
        (dict(type="PasteObjects", fill_to=dict(Car=3), min_points=dict(Cra=1)), "Cra"),
        (dict(type="JitterObjects", tries=0), "tries must be"),
        (dict(type="LaserMix", bands=4), "bands must be a list"),
        (dict(type="RandomChoice", transforms=[]), "at least one"),
        (SEGMENTATION[0], "LaserMix needs point labels"),
    ],
)
def test_wrong_settings_fail_before_the_first_step(step, message):
    with pytest.raises(ValueError, match=message):
        SimulatedDataset("a", pipeline=[step], length=1).check()


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomFlip(y=1),
        transforms.RandomFlip(y=0, x=1),
        transforms.RandomRotate((1, 2)),
        transforms.RandomScale((2, 2)),
        transforms.JitterObjects(),
        transforms.PasteObjects(dict(Car=20)),
        transforms.PolarMix(["Car"], 1),
        transforms.LaserMix(),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_normals_turn_with_their_points(transform):
    class Arrows(SimulatedDataset):
        """Each box holds two points: the tail and the tip of the direction that both carry."""

        def load(self, index):
            boxes = np.float32([box_at(10 + 20 * index, y, 0.3) for y in (-10, 10)])
            arrow = np.float32([0.12, 0.16, 0.001])
            xyz = (boxes[:, None, :3] + [0, 0, 0.5] + [0 * arrow, arrow]).reshape(4, 3)
            points = np.column_stack([xyz, np.ones(4), np.tile(5 * arrow, (4, 2))]).astype("f4")
            labels = {"labels": np.zeros(2, int), "point_labels": np.zeros(4, int)}
            fields = {"points": Field("point", {(4, 5, 6): "direction", (7, 8, 9): "direction"})}
            return {"points": points, "boxes": boxes, "fields": fields, **labels}

    if isinstance(transform, transforms.PasteObjects):
        transform.min_points["Car"] = 1
    points = Arrows("arrows", pipeline=[transform], length=2).sample(0, seed=0)["points"]
    arrows = points[1::2, :3] - points[::2, :3]
    arrows /= np.linalg.norm(arrows, axis=1, keepdims=True)
    np.testing.assert_allclose(points[:, 4:], np.tile(arrows, 2).repeat(2, 0), atol=1e-3)
