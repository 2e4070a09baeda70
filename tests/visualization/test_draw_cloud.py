import base64

import numpy as np
import pytest
from cloud_files import COUNT, LABELS, XYZ, write_cloud
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from viewer_pages import counts, scene_of

from mmsparse import io
from mmsparse.visualization import draw_cloud, page
from mmsparse.visualization.scene import PALETTE


def test_the_picture_puts_classes_where_they_are(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 100, (3000, 3)) + XYZ[0]
    cloud = io.PointCloud(xyz, {}, np.ones(len(xyz), bool))
    east = xyz[:, 0] > XYZ[0, 0] + 50
    draw_cloud(tmp_path / "a.png", cloud, labels=east, class_names=["$^$", "_b"], title="$\\x$")
    picture = imread(tmp_path / "a.png")[:-100, :, :3]  # without the legend
    west, east = (np.nonzero(abs(picture - to_rgb(c)).max(2) < 0.02)[1] for c in PALETTE[:2])
    assert len(west) > 1000 and west.max() < east.min() + 10


def test_a_large_cloud_is_sampled_and_keeps_its_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_DRAWN_POINTS", 25)
    cloud = io.read_points(write_cloud(tmp_path, "big.ply"))
    draw_cloud(tmp_path / "a.html", cloud, labels=LABELS)
    scene = scene_of(tmp_path / "a.html")
    xyz = np.frombuffer(base64.b64decode(scene["xyz"]), "<f4").reshape(25, 3) + scene["origin"]
    gaps = np.abs(xyz[:, None] - XYZ).max(2)
    assert gaps.min(1).max() < 1e-5 and sum(counts(scene).values()) == scene["total"] == COUNT
    names = [
        scene["classes"][i]["name"] for i in np.frombuffer(base64.b64decode(scene["labels"]), "<u2")
    ]
    assert names == [f"class {label}" for label in LABELS[gaps.argmin(1)]]


@pytest.mark.parametrize("count", [0, 1])
def test_clouds_of_no_extent(tmp_path, count):
    cloud = io.PointCloud(XYZ[:count], {}, np.ones(count, bool))
    for name in ("a.png", "a.html"):
        draw_cloud(tmp_path / name, cloud, io.Boxes([], []), LABELS[:count])
    assert scene_of(tmp_path / "a.html")["total"] == count and imread(tmp_path / "a.png").size
