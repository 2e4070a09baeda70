import pickle
from dataclasses import replace

import numpy as np
import pytest

from mmsparse.evaluation import evaluate_tracks
from mmsparse.io import Boxes
from mmsparse.registry import TRACKERS
from mmsparse.tracking import Tracker
from mmsparse.utils.boxes import rotate, wrap_angle

CART = [3.0, 1.5, 1.2]
NOTHING = Boxes(np.zeros((0, 7)), [], [])


def carts(*places, **columns):
    return Boxes([[x, y, 0, *CART, 0] for x, y in places], ["cart"] * len(places), **columns)


def yard(frames=60, seed=0):
    """Carts and people in lanes, past which the sensor drives and turns: truth and poses."""
    rng = np.random.default_rng(seed)
    sizes = np.array([CART, [0.6, 0.6, 1.7]] * 4)
    starts = np.c_[rng.uniform(0, 30, 8), np.arange(8) * 3.0 - 10]
    speeds = np.c_[rng.uniform(-1, 1, 8) * np.tile([8, 1.5], 4), np.zeros(8)]
    truth, poses, place = [], [], np.zeros(2)
    for time in np.arange(frames) / 10:
        turn = 0.4 * np.sin(time / 1.5)
        place = place + 0.7 * np.array([np.cos(turn), np.sin(turn)])
        pose = np.eye(4)
        pose[:2, :2] = [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
        pose[:2, 3] = np.add(place, [4e5, 5e6])
        xy = np.transpose(rotate(*(starts + speeds * time - place).T, -turn))
        boxes = np.c_[xy, np.zeros(8), sizes, np.full(8, -turn)]
        velocities = np.transpose(rotate(*speeds.T, -turn))
        truth.append(Boxes(boxes, ["cart", "person"] * 4, None, velocities, np.arange(8)))
        poses.append(pose)
    return truth, poses


def detected(truth, seed=0):
    """Jittered, flipped and dropped, among weaker false boxes. Scores are logits."""
    rng, frames = np.random.default_rng(seed), []
    for true in truth:
        strays = true.boxes[:3] + rng.normal(size=(3, 7)) * [15, 15, 0, 0, 0, 0, 1]
        boxes = np.r_[true.boxes + rng.normal(size=(8, 7)) * 0.04, strays]
        boxes[:, 6] += np.pi * (rng.random(11) < 0.1)
        scores = rng.normal([6] * 8 + [-1] * 3)
        frames.append(Boxes(boxes, [*true.names, *true.names[:3]], scores)[rng.random(11) > 0.1])
    return frames


def track(frames, poses=None, **settings):
    tracker = Tracker(**settings)
    return [tracker.update(f, pose=poses and poses[i]) for i, f in enumerate(frames)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("posed", [False, True])
def test_tracks_survive_a_poor_detector(seed, posed):
    truth, poses = yard(seed=seed)
    tracks = track(detected(truth, seed), poses if posed else None)
    for scores in evaluate_tracks([(truth[15:], tracks[15:])]).values():
        assert scores["switches"] == 0
        assert scores["MOTA"] > 90  # the detector's own misses and false boxes leave under 70
    assert np.abs(wrap_angle(tracks[-1].boxes[:, 6] - truth[-1].boxes[0, 6])).max() < 0.2


def test_velocities_are_over_the_ground_with_poses():
    truth, poses = yard()
    last = track([Boxes(true.boxes, true.names) for true in truth], poses)[-1]
    assert last.ids.tolist() == list(range(8))
    assert last.scores is None
    np.testing.assert_allclose(last.velocities, truth[-1].velocities, atol=0.01)
    np.testing.assert_allclose(last.boxes, truth[-1].boxes, atol=0.01)


def test_uneven_times_give_the_true_velocity():
    tracker = Tracker()
    for time in np.cumsum([0, 0.05, 0.3, 0.05, 0.5, 0.1, 0.4]):
        tracks = tracker.update(carts((7 * time, -2 * time)), 1.7e9 + time)
        assert tracks.ids.tolist() == [0]
    np.testing.assert_allclose(tracks.velocities, [[7, -2]], atol=0.05)


@pytest.mark.parametrize("pose", [None, np.eye(4)])
def test_a_detectors_velocities_tell_apart_objects_that_swap_places(pose):
    velocities = [[12, 0], [-12, 0]]
    tracker = Tracker(period=0.5)
    first = tracker.update(carts((0, 0), (6, 1), velocities=velocities), pose=pose)
    np.testing.assert_allclose(first.velocities, velocities, rtol=0.02)
    second = tracker.update(carts((6, 0), (0, 1), velocities=velocities), pose=pose)
    assert second.ids.tolist() == [0, 1]
    np.testing.assert_allclose(second.boxes[:, :2], [[6, 0], [0, 1]], atol=0.05)


def test_an_unknown_velocity_is_not_zero():
    frames = [carts((step, 0), velocities=[[np.nan, np.nan]]) for step in range(8)]
    last = track(frames, [np.eye(4)] * 8)[-1]
    np.testing.assert_allclose(last.velocities, [[10, 0]], atol=0.05)


def test_neither_the_unit_nor_the_scale_of_scores_matters():
    frames = detected(yard(30)[0])
    unit = np.array([1000] * 6 + [1])
    others = [replace(f, boxes=f.boxes * unit, scores=1 / (1 + np.exp(-f.scores))) for f in frames]
    for ours, theirs in zip(track(frames), track(others), strict=True):
        assert ours.ids.tolist() == theirs.ids.tolist()
        np.testing.assert_allclose(ours.boxes, theirs.boxes / unit, atol=1e-6)


@pytest.mark.parametrize(("hidden", "same"), [(8, True), (12, False)])
def test_an_id_is_kept_for_max_age(hidden, same):
    frames = [carts((step / 2, 0)) for step in range(30)]
    frames[10 : 10 + hidden] = [NOTHING] * hidden
    tracks = track(frames, max_age=1)
    np.testing.assert_allclose(tracks[10].boxes, carts((5, 0)).boxes, atol=0.05)
    assert len(tracks[15]) == 0
    assert tracks[-1].ids.tolist() == [0 if same else 1]


def test_classes_do_not_mix():
    frames = [carts((0, 0))] * 5 + [replace(carts((0, 0)), names=["crate"])] * 5
    last = track(frames)[-1]
    assert (last.names, last.ids.tolist()) == (["crate"], [1])


def test_no_box_is_held_back_without_a_least_confidence():
    frames = detected(yard(30)[0])
    for boxes, tracks in zip(frames, track(frames, min_confidence=0), strict=True):
        apart = np.linalg.norm(boxes.boxes[:, None, :2] - tracks.boxes[:, :2], axis=2)
        assert apart.min(1).max() < 1
        assert len(set(tracks.ids)) == len(tracks) >= len(boxes)


def test_memory_is_flat():
    rng, tracker, sizes = np.random.default_rng(0), Tracker(), []
    for step in range(1000):
        passing = [(step % 20, 50 * (step // 20) + 5 * lane) for lane in range(4)]
        tracker.update(carts(*passing, *rng.uniform(-99, 0, (3, 2)), scores=rng.random(7)))
        if step % 500 == 499:
            sizes.append(len(pickle.dumps(vars(tracker) | {"_ids": None})))
    assert sizes[1] < 1.05 * sizes[0]


def test_unrelated_frames_are_pointed_out():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="Are the frames consecutive"):
        track([carts(*rng.uniform(-40, 40, (6, 2))) for _ in range(20)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(time=1.0), "time went from 1.0 to 1.0"),
        (dict(time=None), "a time with every frame"),
        (dict(time=np.nan), "number of seconds"),
        (dict(pose=None), "a pose with every frame"),
        (dict(pose=np.eye(3)), r"\(4, 4\)"),
        (dict(pose=np.eye(4) + np.eye(4, k=-3)), "last column"),
        (dict(boxes=carts((np.nan, 0))), "boxes must be finite"),
        (dict(boxes=carts((0, 0), scores=[np.inf])), "scores must be finite"),
    ],
)
def test_bad_input_leaves_the_tracker_as_it_was(arguments, message):
    good = dict(boxes=carts((0, 0)), time=1.1, pose=np.eye(4))
    tracker = TRACKERS.build(dict(type="Tracker", max_age=1))
    tracker.update(**good | dict(time=1.0))
    with pytest.raises(ValueError, match=message):
        tracker.update(**good | arguments)
    assert tracker.update(**good).ids.tolist() == [0]


def test_empty_frames_give_empty_tracks():
    empty = Boxes(np.zeros((0, 7)), [], [], np.zeros((0, 2)))
    for tracks in track([empty] * 6, [np.eye(4)] * 6):
        assert (tracks.ids.shape, tracks.velocities.shape) == ((0,), (0, 2))
