import numpy as np
import pytest

from mmsparse.datasets.transforms import (
    BlurFields,
    RandomGables,
    RandomStretch,
    RandomThin,
    RandomTilt,
    RandomWaves,
)

POINTS = np.random.default_rng(0).uniform([-9, -9, 0, 0], [9, 9, 12, 1], (2000, 4)).astype("f4")
seeds = pytest.mark.parametrize("seed", range(4))


def apply(transform, seed):
    sample = {"points": POINTS, "point_labels": np.arange(len(POINTS))}
    before = POINTS.copy()
    transform(sample, np.random.default_rng(seed), None)
    np.testing.assert_array_equal(POINTS, before)
    return sample["points"], POINTS[sample["point_labels"]]


@seeds
@pytest.mark.parametrize(
    "transform", [RandomTilt(0.5), RandomStretch(), RandomGables(probability=1)]
)
def test_low_points_keep_their_height_and_high_ones_stay_high(transform, seed):
    after, before = apply(transform, seed)
    low = before[:, 2] <= 2
    np.testing.assert_array_equal(after[low, 2:], before[low, 2:])
    assert (after[~low, 2] > 2).all() and (after[~low, 2] != before[~low, 2]).mean() > 0.9


@seeds
def test_high_points_tilt_as_a_plane(seed):
    after, before = apply(RandomTilt(0.3), seed)
    high = before[:, 2] > 7
    gradient, residual, *_ = np.linalg.lstsq(before[high, :2], (after - before)[high, 2])
    assert residual < 1e-6 and 0 < np.hypot(*gradient) <= 0.3


@seeds
def test_waves_are_low_and_move_z_alone(seed):
    after, before = apply(RandomWaves(0.2, banks=0.4), seed)
    assert 0 < np.abs(after - before)[:, 2].max() < 0.8
    np.testing.assert_array_equal(after[:, [0, 1, 3]], before[:, [0, 1, 3]])


@seeds
def test_thinning_keeps_labels_with_their_points(seed):
    after, before = apply(RandomThin(0.25), seed)
    assert 500 <= len(np.unique(after, axis=0)) == len(after) < 2000
    np.testing.assert_array_equal(after, before)


@seeds
def test_blurring_stays_in_range_and_in_its_column(seed):
    after, before = apply(BlurFields([3], probability=1), seed)
    np.testing.assert_array_equal(after[:, :3], before[:, :3])
    assert (after != before)[:, 3].mean() > 0.9 and 0 <= after[:, 3].min() < after[:, 3].max() <= 1
    with pytest.raises(ValueError, match="needs column 4"):
        apply(BlurFields([3, 4]), seed)
