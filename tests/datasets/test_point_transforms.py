import numpy as np
import pytest

from mmsparse.datasets.transforms import DropColor, JitterPoints, RandomBlock


def room(count=4000):
    points = np.random.default_rng(0).random((count, 6), np.float32) * np.float32(
        [8, 6, 3, 1, 1, 1]
    )
    return {"points": points, "point_labels": np.arange(count)}


def applied(transform, sample, seed=0):
    transform(sample, np.random.default_rng(seed), None)
    return sample


@pytest.mark.parametrize("seed", range(8))
def test_a_block_is_a_whole_column_inside_the_scene(seed):
    points, block = room()["points"], applied(RandomBlock([4, 3]), room(), seed)
    np.testing.assert_array_equal(block["points"], points[block["point_labels"]])
    low, high = block["points"][:, :2].min(0), block["points"][:, :2].max(0)
    np.testing.assert_allclose(high - low, [4, 3], atol=0.05)
    assert ((points[:, :2] >= low) & (points[:, :2] <= high)).all(1).sum() == len(block["points"])


def test_block_sizes():
    assert len(applied(RandomBlock(10), room())["points"]) == 4000
    assert len(set(applied(RandomBlock(4, num_points=99), room())["point_labels"])) == 99
    assert len(applied(RandomBlock(1), room(0))["points"]) == 0
    assert len(applied(RandomBlock(1, min_points=10**6), room(1))["points"]) == 1


@pytest.mark.parametrize("seed", range(8))
def test_blocks_seek_labelled_points(seed):
    sample = room()
    x, y = sample["points"][:, :2].T
    sample["point_labels"][5:][(x[5:] > 1) | (y[5:] > 1)] = -1
    block = applied(RandomBlock(1, min_points=10), sample, seed)
    assert (block["point_labels"] >= 0).sum() >= 10


def test_a_block_keeps_the_boxes_centred_in_it():
    points = room()["points"]
    boxes = np.pad(points, [(0, 0), (0, 1)])
    block = applied(RandomBlock(2), {"points": points, "boxes": boxes, "labels": np.arange(4000)})
    np.testing.assert_array_equal(block["boxes"][:, :6], block["points"])
    np.testing.assert_array_equal(points[block["labels"]], block["points"])


def test_jitter_moves_positions_alone():
    moved = applied(JitterPoints(0.01, 0.025), room())["points"] - room()["points"]
    assert moved[:, :3].std() == pytest.approx(0.01, rel=0.05)
    assert np.abs(moved).max() == pytest.approx(0.025, rel=1e-3) and not moved[:, 3:].any()


def test_colour_is_dropped_from_whole_samples():
    results = [applied(DropColor(0.2), room(5), seed)["points"] for seed in range(200)]
    dropped = [points for points in results if not points[:, 3:].all()]
    assert 25 < len(dropped) < 55
    assert all(points[:, :3].all() and not points[:, 3:].any() for points in dropped)
    with pytest.raises(ValueError, match="columns 4 to 6"):
        applied(DropColor(first_column=4), room())
