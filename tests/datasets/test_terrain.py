import numpy as np
import pytest
from sites import BUILDING, CORNER, GROUND, hills, intensities, level, site, slope

from mmsparse.datasets import rasters
from mmsparse.datasets.terrain import measure
from mmsparse.io import read_points


def heights_of(xyz, rows=None):
    return measure(xyz, xyz[:, :0], np.arange(len(xyz)) if rows is None else rows)[0]


def assert_close_to_truth(xyz, heights, classes):
    error = np.abs(heights_of(xyz) - heights)
    assert np.percentile(error[classes == GROUND], 99) < 0.2
    assert (error < 0.2 + 0.3 * heights).mean() > 0.995


@pytest.mark.parametrize("relief", [level, slope, hills])
def test_ground_under_trees_and_houses(relief):
    assert_close_to_truth(*site(relief))


@pytest.mark.parametrize("relief", [level, lambda x, y: 0.05 * x])
@pytest.mark.parametrize("hall", [(20, 20, 110, 90), (0, 0, 70, 70)], ids=["whole", "cut"])
def test_a_roof_wider_than_any_window(relief, hall):
    assert_close_to_truth(*site(relief, side=150, houses=[hall], density=1.5, wooded=0))


def test_a_tower_on_a_hall():
    xyz, heights, classes = site(side=150, houses=[(20, 20, 110, 110)], density=1.5, wooded=0)
    tower = 9 * (np.abs(xyz - CORNER - 75)[:, :2] < 40).all(1)
    xyz[:, 2] += tower
    assert_close_to_truth(xyz, heights + tower, classes)


def test_a_terrace_is_ground():
    xyz, _, _ = site(lambda x, y: 3.0 * (x > 40), houses=[], wooded=0)
    assert (np.abs(heights_of(xyz)) < 0.2).mean() > 0.93


def test_noise_below_the_ground_is_left_there():
    xyz, heights, classes = site(hills, wooded=0)
    noise = np.flatnonzero(classes == GROUND)[::900]
    xyz[noise, 2] -= 20
    found = heights_of(xyz)
    assert (found[noise] < -19).all()
    assert (
        np.abs(np.delete(found - heights, noise)[np.delete(classes, noise) == GROUND]).max() < 0.5
    )


@pytest.mark.parametrize("relief", [level, hills])
@pytest.mark.parametrize("depths", [(1, 5), (3, 40)])
def test_much_noise_at_many_depths_does_not_sink_the_ground(relief, depths):
    xyz, heights, classes = site(relief)
    random = np.random.default_rng(0)
    noise = random.choice(len(xyz), 200, replace=False)
    xyz[noise, 2] -= heights[noise] + random.uniform(*depths, len(noise))
    classes[noise] = 7
    assert (np.abs(heights_of(xyz) - heights)[classes == GROUND] < 0.3).mean() > 0.98


def test_order_far_points_and_all_but_the_lowest_do_not_matter():
    xyz, _, _ = site(hills)
    want, order = heights_of(xyz), np.random.default_rng(0).permutation(len(xyz))
    np.testing.assert_allclose(heights_of(xyz[order]), want[order], atol=1e-6)
    np.testing.assert_allclose(heights_of(np.r_[xyz, [[0, 0, 0]]])[:-1], want, atol=1e-6)
    corner = np.flatnonzero((xyz - CORNER)[:, :2].max(1) < 30)
    thinned = xyz[np.r_[corner, rasters.lowest_points(xyz)]]
    np.testing.assert_allclose(heights_of(thinned, np.arange(len(corner))), want[corner], atol=1e-6)


def test_sheets_join_without_a_seam(monkeypatch):
    xyz, _, _ = site(hills, side=40, houses=[(5, 5, 14, 10)])
    xyz = np.concatenate([xyz + np.array([40 * step, 0, 0]) for step in range(15)])
    want = heights_of(xyz)
    monkeypatch.setattr(rasters, "SHEET", 290)
    assert np.abs(heights_of(xyz) - want).max() < 0.01


@pytest.mark.parametrize("count", [0, 1, 2, 5, 60])
@pytest.mark.parametrize("spread", [(0, 0, 0), (0, 0, 9), (30, 0, 0), (9, 9, 90), (150, 150, 9)])
def test_any_few_points_get_finite_values(count, spread):
    xyz = np.random.default_rng(count).random((count, 3)) * spread - 7
    heights, ranks = measure(xyz, np.zeros((count, 1), "f4"), np.arange(count))
    assert heights.shape == (count,) and np.isfinite(heights).all() and (ranks == 0.5).all()


def test_ranks_outlast_a_scanners_gain_and_curve():
    xyz, _, classes = site()
    values = intensities(classes).astype("f4")
    _, ranks = measure(xyz, np.c_[values, values * 60, (values / 60) ** 2], np.arange(len(xyz)))
    assert np.abs(ranks - ranks[:, :1]).max() < 0.01
    assert ranks[classes == GROUND].mean() > 0.5 > 0.2 > np.median(ranks[classes == 5])


def test_a_real_roof_with_ground_on_one_side_alone(shared):
    cloud = read_points(shared("data/airborne/pdal_sample_c.las"))
    heights, classes = heights_of(cloud.xyz), cloud.fields["classification"]
    assert (heights[classes == BUILDING] > 1).mean() > 0.99
    assert (np.abs(heights[classes == GROUND]) < 0.2).mean() > 0.99
