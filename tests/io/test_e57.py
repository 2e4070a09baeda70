from pathlib import Path

import numpy as np
import pytest
from e57_files import cartesian, write_e57

from mmsparse.io import read_points

DATA = Path(__file__).parents[3] / "shared/data/e57"
QUARTER_TURN = [0.5**0.5, 0, 0, 0.5**0.5]  # about z


@pytest.fixture
def two_scans(tmp_path):
    first = cartesian([[1, 0, 0], [9, 9, 9], [0, 2, 3]]) | {
        "cartesianInvalidState": [0, 1, 0],
        "intensity": [0.5, 0.6, 0.7],
        "isIntensityInvalid": [0, 0, 1],
        "nor:normalX": [1.0, 0, 0],
        "nor:normalY": [0.0, 0, 0],
        "nor:normalZ": [0.0, 1, 1],
        "pose": [*QUARTER_TURN, 500_000.001, 5_400_000.002, 10],
    }
    second = {
        "sphericalRange": [2.0, 4.0, 0.0],
        "sphericalAzimuth": [np.pi / 2, np.pi, 0],
        "sphericalElevation": [0, np.pi / 6, 0],
        "sphericalInvalidState": [0, 0, 2],
        "colorRed": [60_000, 1, 2],
    }
    return write_e57(tmp_path / "site.E57", [first, second])


def test_scans_are_joined_in_the_files_frame(two_scans):
    cloud = read_points(two_scans)
    expected = [[500_000.001, 5_400_001.002, 10], [499_998.001, 5_400_000.002, 13]]
    np.testing.assert_allclose(cloud.xyz, [*expected, [0, 2, 0], [-(12**0.5), 0, 2]], 0, 1e-8)
    assert cloud.kept.tolist() == [True, False, True, True, True, False]
    nan = np.nan
    fields = {
        "intensity": [0.5, nan, nan, nan],
        "normal_x": [0, 0, nan, nan],
        "normal_y": [1, 0, nan, nan],
        "normal_z": [0, 1, nan, nan],
        "red": [nan, nan, 60_000, 1],
        "scan": [0, 0, 1, 1],
    }
    assert cloud.fields.keys() == fields.keys()
    for name, values in fields.items():
        np.testing.assert_allclose(cloud.fields[name], values, atol=1e-7)


def test_a_scan_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("mmsparse.io.e57._CHUNK", 7)
    xyz = np.random.default_rng(0).normal(size=(100, 3))
    np.testing.assert_equal(read_points(write_e57(tmp_path / "a.e57", [cartesian(xyz)])).xyz, xyz)


def test_damage_is_named_and_the_file_is_kept(two_scans):
    data = two_scans.read_bytes()
    for damaged in (b"", data[:1500], data[:100] + b"?" * 8 + data[108:]):
        two_scans.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"site\.E57: truncated, damaged"):
            read_points(two_scans)
        assert two_scans.read_bytes() == damaged


def test_a_pose_that_is_no_rotation_is_refused(tmp_path):
    path = write_e57(tmp_path / "a.e57", [cartesian([[1, 2, 3]]) | {"pose": [0] * 7}])
    with pytest.raises(ValueError, match="pose is not a rotation"):
        read_points(path)


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
def test_other_programs_files():
    bunny = read_points(DATA / "bunnyInt32.e57").xyz
    assert len(bunny) == 30571 and bunny.min(0) == pytest.approx([-0.094689, 0.040011, -0.061873])
    assert read_points(DATA / "ColouredCubeFloat.e57").fields["red"].dtype == np.uint8
    assert read_points(DATA / "ColourRepresentation.e57").fields["red"].max() > 255
    sphere = read_points(DATA / "tiny_spherical.e57")
    assert len(sphere) < len(sphere.kept) == 360
    np.testing.assert_allclose(np.linalg.norm(sphere.xyz, axis=1), 1)
