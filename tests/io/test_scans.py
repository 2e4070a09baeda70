import numpy as np
import pytest
from disk import write

from mmsparse.io import read_scan, scans

POINTS = np.random.default_rng(0).uniform(-50, 50, (100, 4)).astype("<f4")


def test_points_are_read_exactly(tmp_path):
    points = read_scan(write(tmp_path / "a.bin", POINTS.tobytes()))
    assert points.dtype == np.float32
    np.testing.assert_array_equal(points, POINTS)


def test_non_finite_points_are_dropped_with_their_labels(tmp_path):
    points = POINTS[:4].copy()
    points[0, 1], points[2, 3] = np.nan, np.inf
    labels = write(tmp_path / "a.label", np.array([10, 11, 15, 18 + (7 << 16)], "<u4").tobytes())
    points, ids = scans.read_labelled_scan(write(tmp_path / "a.bin", points.tobytes()), labels)
    np.testing.assert_array_equal(points, POINTS[[1, 3]])
    assert ids.tolist() == [11, 18]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated"),
        (POINTS.tobytes()[:-3], "truncated"),
        (POINTS.astype("<f8").tobytes(), "not float32"),
        (POINTS.astype(">f4").tobytes(), "not float32"),
        (b"\xff" * 64, "damaged"),
    ],
    ids=["empty", "cut", "float64", "big-endian", "all NaN"],
)
def test_bad_scans_are_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"bad.bin.*{message}"):
        read_scan(write(tmp_path / "bad.bin", content))


def test_too_many_points_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scans, "MAX_POINTS", 99)
    with pytest.raises(ValueError, match="100 points; the limit is 99"):
        read_scan(write(tmp_path / "a.bin", POINTS.tobytes()))
